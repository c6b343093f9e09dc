"""Reaching the envs that live inside a batched env, in this process or in its workers."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from torchrl.envs import EnvBase, ParallelEnv, SerialEnv, TransformedEnv

_R = TypeVar("_R")
_COMMAND = "_devicefix_call"


def layers(env: EnvBase) -> Iterator[EnvBase]:
    """An env and each ``base_env`` under it, outermost first."""
    yield env
    if isinstance(env, TransformedEnv):
        yield from layers(env.base_env)


def batched_base(env: EnvBase) -> SerialEnv | ParallelEnv | None:
    """The serial or parallel env that lies under all transforms, if there is one."""
    *_, base = layers(env)
    return base if isinstance(base, SerialEnv | ParallelEnv) else None


def call_in_workers(
    batched: SerialEnv | ParallelEnv, function: Callable[..., _R], arguments: Sequence[tuple[Any, ...]] | None = None
) -> list[_R]:
    """Return ``function(worker_env, *arguments[i])`` for each worker, starting the workers if need be.

    For a ParallelEnv the function, its arguments and its result are pickled. An exception is raised here, once every
    worker has answered, and the workers live on.
    """
    if batched.is_closed:
        batched.start()
    arguments = [()] * batched.num_workers if arguments is None else arguments
    if isinstance(batched, SerialEnv):
        return [function(env, *own) for env, own in zip(batched._envs, arguments, strict=True)]
    if not all(worker.is_alive() for worker in batched._workers):
        raise RuntimeError("A worker of this ParallelEnv has died.")
    for channel, own in zip(batched.parent_channels, arguments, strict=True):
        channel.send((_COMMAND, ((_Receiver(), function, own), {})))
    answers = [channel.recv()[1] for channel in batched.parent_channels]
    for index, (failure, _) in enumerate(answers):
        if failure is not None:
            raise RuntimeError(f"Worker {index} of the ParallelEnv failed:\n{failure}")
    return [result for _, result in answers]


class _Receiver:
    """A worker can only be asked to call a method of its env. Unpickling this gives it one, even with the swap off."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _install_receiver, ()


def _install_receiver() -> None:
    setattr(EnvBase, _COMMAND, _receive)


def _receive(env: EnvBase, _: None, function: Callable[..., Any], own: tuple[Any, ...]) -> tuple[str | None, Any]:
    try:
        return None, function(env, *own)
    except Exception:
        return traceback.format_exc(), None
