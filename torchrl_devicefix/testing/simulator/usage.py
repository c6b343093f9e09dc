"""How much memory the tensors on each posed GPU hold, in the words of ``torch.cuda.memory_stats``."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import threading
from collections.abc import Iterator
from typing import Any

import torch

from torchrl_devicefix.testing.simulator import tally
from torchrl_devicefix.testing.simulator.sizes import format_size

_BLOCK = 512
_SIZES = ("allocated_bytes", "active_bytes", "requested_bytes", "reserved_bytes")
_COUNTS = ("allocation", "active", "segment")

#: The size of each GPU.
capacity = 24 * 2**30
#: The share of it that this process may take, by the device's index.
fractions: dict[int, float] = {}
_failures: collections.Counter[int] = collections.Counter()


class _Thread(threading.local):
    is_counting = True


_thread = _Thread()


@dataclasses.dataclass
class _Figure:
    current: int = 0
    peak: int = 0
    allocated: int = 0
    freed: int = 0

    def add(self, amount: int) -> None:
        self.current += amount
        self.allocated += amount
        self.peak = max(self.peak, self.current)

    def remove(self, amount: int) -> None:
        self.current -= amount
        self.freed += amount


# The bytes and the number of allocations, by the device's index.
_figures: dict[int, tuple[_Figure, _Figure]] = collections.defaultdict(lambda: (_Figure(), _Figure()))


class Allocation:
    """Counts for as long as the storage that holds it lives."""

    __slots__ = ("_bytes", "_count", "_size")

    def __init__(self, index: int, size: int) -> None:
        self._size = 0
        self._bytes, self._count = _figures[index]
        if size and _thread.is_counting:
            size = -(-size // _BLOCK) * _BLOCK
            check_room(index, size)
            self._size = size
            self._bytes.add(size)
            self._count.add(1)
            if self._bytes.current == self._bytes.peak:
                tally.note_bytes_in_use(self._bytes.current)

    def __del__(self) -> None:
        self._bytes.remove(self._size)
        self._count.remove(bool(self._size))


def check_room(index: int, size: int) -> None:
    __tracebackhide__ = True
    used = bytes_in_use(index)
    if used + size > capacity * fractions.get(index, 1):
        _failures[index] += 1
        allowed = f" This process is allowed {fractions[index]:.0%} of it." if index in fractions else ""
        raise torch.OutOfMemoryError(
            f"CUDA out of memory. Tried to allocate {format_size(size)}. GPU {index} has a total capacity of "
            f"{format_size(capacity)} of which {format_size(capacity - used)} is free.{allowed} The simulator counts "
            "tensors, not workspaces, and `run --sim --gpu-memory SIZE` sets the capacity."
        )


@contextlib.contextmanager
def uncounted() -> Iterator[None]:
    """For the intermediate results of what is one fused kernel on a GPU."""
    before, _thread.is_counting = _thread.is_counting, False
    try:
        yield
    finally:
        _thread.is_counting = before


def leave_backward_uncounted(result: torch.Tensor, inputs: tuple[torch.Tensor, ...]) -> None:
    """The same for the backward pass, from ``result`` to ``inputs``."""
    seen, waiting = {None, *(tensor.grad_fn for tensor in inputs)}, [result.grad_fn]
    while waiting:
        node: Any = waiting.pop()
        if node not in seen and node.next_functions:
            seen.add(node)
            node.register_prehook(lambda _: setattr(_thread, "is_counting", False))
            node.register_hook(lambda *_: setattr(_thread, "is_counting", True))
            waiting += [earlier for earlier, _ in node.next_functions]


def bytes_in_use(index: int) -> int:
    return _figures[index][0].current


def statistics(index: int) -> dict[str, Any]:
    """Nothing is cached or split, so what is reserved is what is allocated, and all of it is in one pool."""
    size, count, nothing = (dataclasses.asdict(figure) for figure in (*_figures[index], _Figure()))
    pooled = dict.fromkeys(_SIZES, size) | dict.fromkeys(_COUNTS, count)
    pooled |= dict.fromkeys(("inactive_split", "inactive_split_bytes"), nothing)
    return {
        **{name: {"all": figure, "large_pool": figure, "small_pool": nothing} for name, figure in pooled.items()},
        **dict.fromkeys(("oversize_allocations", "oversize_segments"), nothing),
        "num_ooms": _failures[index],
        "num_alloc_retries": 0,
    }


def reset_peaks(index: int) -> None:
    for figure in _figures[index]:
        figure.peak = figure.current


def reset_totals(index: int) -> None:
    for figure in _figures[index]:
        figure.allocated = figure.freed = 0
