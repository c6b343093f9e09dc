"""Calling a function on the env of each of a collector's workers, without stopping the collection."""

from __future__ import annotations

import threading
import traceback
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from torchrl.envs import EnvBase

from torchrl_devicefix.placement.batched import batched_base

_R = TypeVar("_R")
_METHOD = "_devicefix_read"


def call_on_envs(collector: Any, function: Callable[[EnvBase], _R]) -> list[_R]:
    """Return ``function(env)`` for each env of a collector. For one in a worker, both are pickled."""
    from torchrl.collectors import MultiAsyncCollector, MultiCollector

    workers = collector.num_workers if isinstance(collector, MultiCollector) else None
    if "remote_collectors" in dir(collector):
        workers = len(collector.remote_collectors)
    if workers is None:
        if not isinstance(env := getattr(collector, "env", None), EnvBase):
            raise TypeError(f"Cannot reach the envs of a {type(collector).__name__}. Pass its EnvCreator instead.")
        thread = vars(collector).get("_thread")
        if thread not in (None, threading.current_thread()) and batched_base(env) is not None:
            return [_between_batches(collector, thread, lambda: function(env))]
        return [function(env)]
    if vars(collector).get("closed"):
        raise RuntimeError(f"This {type(collector).__name__} has been shut down, and its envs with it.")
    answers = collector.map_fn(f"env.{_METHOD}", [(_Receiver(), function)] * workers)
    if isinstance(collector, MultiAsyncCollector) and collector.running and not collector._running_free:
        _send_back_to_work(collector)
    for index, (failure, _) in enumerate(answers):
        if failure is not None:
            raise RuntimeError(f"Worker {index} of the collector failed:\n{failure}")
    return [result for _, result in answers]


def _between_batches(collector: Any, thread: threading.Thread, work: Callable[[], _R]) -> _R:
    """Have the thread of a started Collector do the work: two threads cannot both talk to a batched env's workers."""
    result: Future[_R] = Future()

    def work_then_rollout() -> Any:
        del collector.rollout
        try:
            result.set_result(work())
        except Exception as error:
            result.set_exception(error)
        return collector.rollout()

    collector.rollout = work_then_rollout
    while thread.is_alive() and not result.done():
        wait([result], timeout=0.1)
    if result.done():
        return result.result()
    del collector.rollout
    return work()


class _Receiver:
    """Unpickling this gives the worker's env a method to call, even with the swap off."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _install_receiver, ()


def _install_receiver() -> None:
    setattr(EnvBase, _METHOD, _receive)


def _receive(env: EnvBase, _: None, function: Callable[[EnvBase], Any]) -> tuple[str | None, Any]:
    try:
        return None, function(env)
    except Exception:  # map_fn would raise it before it has read the other workers' answers
        return traceback.format_exc(), None


def _send_back_to_work(collector: Any) -> None:
    """An asynchronous worker that gets any message drops its batch and waits for an order that never comes.

    Only a worker whose batch is waiting to be read gets one from the collector, and the queue does not say which that
    is. So the batch is taken out here and served at the next read.
    """
    held = vars(collector).get("_get_from_queue") or _HeldBatches(collector)
    if collector.queue_out.full():
        held.batches.append(type(collector)._get_from_queue(collector))
        collector._get_from_queue = held
    order = "continue_random" if collector._should_use_random_frames() else "continue"
    for index in set(range(collector.num_workers)) - {batch[0] for batch in held.batches}:
        collector.pipes[index].send((index, order))


class _HeldBatches:
    """Stands in for a collector's ``_get_from_queue`` until its batches are read."""

    def __init__(self, collector: Any) -> None:
        self.collector = collector
        self.batches: deque[tuple[int, int, Any]] = deque()

    def __call__(self, timeout: float | None = None) -> tuple[int, int, Any]:
        if len(self.batches) == 1:
            del self.collector._get_from_queue
        return self.batches.popleft()
