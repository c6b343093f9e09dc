"""Questions that a collector's worker answers on the side. Any other message makes it drop the batch that it holds."""

from __future__ import annotations

import contextlib
import queue
import time
from collections.abc import Callable
from typing import Any, TypeVar

from torchrl_devicefix.swap import changed_results
from torchrl_devicefix.workers.calls import answer, call_in_workers, exchange_with_pipes, request, results
from torchrl_devicefix.workers.interruption import restart_workers

_R = TypeVar("_R")
_QUESTION, _ANSWERED_ASIDE = "question", "answered aside"
_GLANCE_SECONDS = 0.02


def ask_workers(collector: Any, function: Callable[..., _R], *arguments: Any) -> list[_R]:
    """``call_in_workers`` for a function that only reads. Collection goes on."""
    if "pipes" not in vars(collector):
        return call_in_workers(collector, function, [arguments] * len(collector.remote_collectors))
    message = (*request(function, arguments), _QUESTION)
    replies = exchange_with_pipes(collector, dict.fromkeys(range(collector.num_workers), message))
    if any(kind != _ANSWERED_ASIDE for _, kind in replies):  # they were started without the fix
        restart_workers(collector, keep_batch=True)
    return results(collector, dict(enumerate(reply for reply, _ in replies)))


class AnsweringPipe:
    """A worker's end of its pipe. It answers questions by itself, so the worker's loop sees only orders."""

    def __init__(self, pipe: Any, collector: list[Any]) -> None:
        self._pipe, self._collector = pipe, collector
        self._orders: list[Any] = []
        self.was_asked = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._pipe, name)

    def poll(self, timeout: float = 0.0) -> bool:
        deadline = time.monotonic() + timeout
        while not self._orders and self._pipe.poll(max(0.0, deadline - time.monotonic())):
            self._take()
        return bool(self._orders)

    def recv(self) -> Any:
        while not self._orders:
            self._take()
        return self._orders.pop()

    def _take(self) -> None:
        match message := self._pipe.recv():
            case ((_, (_, bytes(call), str(mark)), _), "cascade_execute") if mark == _QUESTION:
                self.was_asked = True
                self._pipe.send((answer(self._collector[0], None, call), _ANSWERED_ASIDE))
            case _:
                self._orders.append(message)


class AnsweringQueue:
    """A worker's end of the queue of batches. It listens for questions while the queue is full."""

    def __init__(self, batches: Any, pipe: AnsweringPipe) -> None:
        self._batches, self._pipe = batches, pipe

    def __getattr__(self, name: str) -> Any:
        return getattr(self._batches, name)

    def put(self, item: Any, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while True:
            with contextlib.suppress(queue.Full):
                self._batches.put(item, timeout=_GLANCE_SECONDS)
                if self._pipe.was_asked:
                    changed_results("collectors.questions")
                self._pipe.was_asked = False
                return
            # After the timeout the worker drops its batch. It must not run out because of whoever asked.
            if (self._pipe.poll() or not self._pipe.was_asked) and time.monotonic() > deadline:
                raise queue.Full
