"""Calling a function in the workers of a batched env or of a collector."""

from __future__ import annotations

import contextlib
import pickle
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from torchrl.envs import EnvBase, ParallelEnv, SerialEnv

from torchrl_devicefix.swap.steering import OnUnpickle

_R = TypeVar("_R")
_METHOD = "_devicefix_call"
_held_in_this_worker: list[contextlib.ExitStack] = []


class WorkerError(RuntimeError):
    """A function raised in a worker, which lives on."""


def worker_count(owner: Any) -> int | None:
    """``None`` for what has no workers that can be called."""
    if hasattr(type(owner), "remote_collectors"):  # Ray's
        return len(owner.remote_collectors)
    return owner.num_workers if isinstance(owner, SerialEnv | ParallelEnv) or "pipes" in vars(owner) else None


def call_in_workers(
    owner: Any, function: Callable[..., _R], arguments: Sequence[tuple[Any, ...]] | None = None
) -> list[_R]:
    """Return ``function(worker, *arguments[i])`` for each worker's env or collector. A batched env is started."""
    return call_some(owner, function, dict(enumerate(arguments or [()] * (worker_count(owner) or 0))))


def call_some(owner: Any, function: Callable[..., _R], arguments: dict[int, tuple[Any, ...]]) -> list[_R]:
    """The same for the workers with these indices. An error is raised once all of them have answered."""
    if isinstance(owner, EnvBase) and owner.is_closed:
        owner.start()
    if isinstance(owner, SerialEnv):
        return [function(owner._envs[index], *own) for index, own in arguments.items()]
    answers = _exchange(owner, {index: request(function, own) for index, own in arguments.items()})
    return results(owner, dict(zip(arguments, answers, strict=True)))


@contextlib.contextmanager
def held_in_workers(owner: Any, context: Callable[[Any], contextlib.AbstractContextManager[_R]]) -> Iterator[list[_R]]:
    """Be within ``context(worker)`` in each process of a ParallelEnv or of a collector."""
    answers, failed = call_in_workers(owner, _enter, [(context,)] * owner.num_workers), True
    try:
        yield answers
        failed = False
    finally:
        # After a worker's death there is nothing to put back, and the error that matters is already on its way.
        if not (owner.is_closed or has_lost_a_worker(owner) if isinstance(owner, ParallelEnv) else owner.closed):
            call_in_workers(owner, _leave, [(failed,)] * owner.num_workers)


def _enter(worker: Any, context: Callable[[Any], contextlib.AbstractContextManager[_R]]) -> _R:
    result = (stack := contextlib.ExitStack()).enter_context(context(worker))
    _held_in_this_worker.append(stack)
    return result


def _leave(_worker: Any, failed: bool) -> None:
    error = RuntimeError("The block failed in the main process.") if failed else None
    _held_in_this_worker.pop().__exit__(type(error) if error else None, error, None)


def request(function: Callable[..., object], arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    # As bytes, because a pipe would put each tensor in shared memory and hold a file descriptor for it.
    return OnUnpickle(_install), pickle.dumps((function, arguments))


def answer(worker: Any, _installed: None, call: bytes, *_marks: str) -> bytes | str:
    """What a worker makes of a ``request``: the pickled result, or a traceback."""
    try:
        function, own = pickle.loads(call)
        return pickle.dumps(function(worker, *own))
    except Exception:
        return traceback.format_exc()


def results(owner: Any, answers: dict[int, Any]) -> list[Any]:
    for index, reply in answers.items():
        if not isinstance(reply, bytes):
            raise WorkerError(f"Worker {index} of the {type(owner).__name__} failed:\n{reply}")
    return list(map(pickle.loads, answers.values()))


def has_lost_a_worker(batched: EnvBase | None) -> bool:
    if not isinstance(batched, ParallelEnv) or batched.is_closed:
        return False
    return any(worker._closed or not worker.is_alive() for worker in batched._workers)


def _exchange(owner: Any, messages: dict[int, tuple[Any, ...]]) -> list[Any]:
    if isinstance(owner, ParallelEnv):
        if has_lost_a_worker(owner):
            raise RuntimeError("A worker of this ParallelEnv has died.")
        for index, message in messages.items():
            owner.parent_channels[index].send((_METHOD, (message, {})))
        return [owner.parent_channels[index].recv()[1] for index in messages]
    if "pipes" in vars(owner):
        return [reply for reply, _ in exchange_with_pipes(owner, messages)]
    import ray

    _check_open(owner)
    return ray.get([owner.remote_collectors[i].cascade_execute.remote(_METHOD, *m) for i, m in messages.items()])


def exchange_with_pipes(collector: Any, messages: dict[int, tuple[Any, ...]]) -> list[tuple[Any, str]]:
    """Each worker's answer, and the kind of message that it came in."""
    _check_open(collector)
    for index, message in messages.items():  # the one request that a worker takes while paused, and survives
        collector.pipes[index].send(((_METHOD, message, {}), "cascade_execute"))
    return [collector._recv_and_check(collector.pipes[index], worker_idx=index) for index in messages]


def _check_open(collector: Any) -> None:
    if vars(collector).get("closed"):
        raise RuntimeError(f"This {type(collector).__name__} has been shut down, and its envs with it.")


def _install() -> None:
    """A worker can only be asked to call a method. Unpickling the request gives it one, even with the swap off."""
    from torchrl.collectors import BaseCollector

    for cls in (EnvBase, BaseCollector):
        setattr(cls, _METHOD, answer)
