"""Talking to a collector that works ahead, in its own thread or in its workers, and setting it going again."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from torchrl_devicefix.swap.steering import frames_of, shadowed


def restart_workers(collector: Any, keep_batch: bool) -> None:
    """Any message makes an asynchronous worker drop the batch that it is on, and wait for an order that never comes."""
    state = vars(collector)
    if not state.get("running") or state.get("closed") or state.get("_running_free"):
        return
    idle = set(range(collector.num_workers))
    if collector.queue_out.full():  # it holds one batch, whose worker gets its next order when that is taken
        if keep_batch:
            collector.queue_out.put(delivered := collector.queue_out.get())
            idle.remove(delivered[0] if isinstance(delivered[0], int) else delivered[0][1])
        else:
            collector._get_from_queue()
    order = "continue_random" if collector._should_use_random_frames() else "continue"
    for index in idle:
        collector.pipes[index].send((index, order))


def collecting_thread(collector: Any) -> threading.Thread | None:
    """The thread of a started Collector, if it runs and is not this one."""
    thread = vars(collector).get("_thread")
    return thread if thread not in (None, threading.current_thread()) and thread.is_alive() else None


@contextlib.contextmanager
def between_batches(collector: Any) -> Iterator[None]:
    """Hold the thread of a started Collector before its next batch."""
    if (thread := collecting_thread(collector)) is None:
        yield
        return
    held, released, rollout = threading.Event(), threading.Event(), collector.rollout

    def wait_then_rollout() -> Any:
        held.set()
        released.wait()
        return rollout()

    try:
        with shadowed(collector, rollout=wait_then_rollout):
            while thread.is_alive() and not held.wait(0.05) and not _waits_for_its_buffer(thread):
                pass
            yield
    finally:
        released.set()


def _waits_for_its_buffer(thread: threading.Thread) -> bool:
    """A buffer may block its writer until the learner samples, which is the thread that asks."""
    names = [frame.f_code.co_name for frame in frames_of(thread.ident or 0)]
    return names[:1] == ["wait"] and "extend" in names
