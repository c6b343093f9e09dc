"""Shared by the benchmarks: stock and the plugin are timed in turn, in one run."""

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager

import torchrl_devicefix

Work = Callable[[], object]


@contextlib.contextmanager
def stock() -> Iterator[None]:
    """Take the swap off for a while."""
    torchrl_devicefix.unpatch()
    try:
        yield
    finally:
        torchrl_devicefix.patch()


def median_seconds(
    contenders: Mapping[str, tuple[Callable[[], AbstractContextManager[object]], Callable[[], Work]]], rounds: int = 9
) -> dict[str, float]:
    """The median CPU time of each contender's work.

    A contender is a context to run in and a function that sets the work up. Rounds are interleaved, so that a busy
    spell of the machine falls on all alike.
    """
    works: dict[str, Work] = {}
    for name, (context, set_up) in contenders.items():
        with context():
            works[name] = set_up()
            works[name]()
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, (context, _set_up) in contenders.items():
            with context():
                start = time.process_time()
                works[name]()
                seconds[name].append(time.process_time() - start)
    return {name: statistics.median(times) for name, times in seconds.items()}


def stock_and_plugin(set_up: Callable[[], Work], rounds: int = 9) -> tuple[float, float]:
    """The median CPU time of the same work on stock and with the plugin."""
    seconds = median_seconds({"stock": (stock, set_up), "plugin": (contextlib.nullcontext, set_up)}, rounds)
    return seconds["stock"], seconds["plugin"]
