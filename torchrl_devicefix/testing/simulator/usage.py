"""How much memory the tensors on each posed GPU hold, in the words of ``torch.cuda.memory_stats``."""

from __future__ import annotations

import collections
import dataclasses
from typing import Any

_BLOCK = 512
_SIZES = ("allocated_bytes", "active_bytes", "requested_bytes", "reserved_bytes")
_COUNTS = ("allocation", "active", "segment")
_EVENTS = ("num_ooms", "num_alloc_retries")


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
        self._size = -(-size // _BLOCK) * _BLOCK
        self._bytes, self._count = _figures[index]
        self._bytes.add(self._size)
        self._count.add(bool(size))

    def __del__(self) -> None:
        self._bytes.remove(self._size)
        self._count.remove(bool(self._size))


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
        **dict.fromkeys(_EVENTS, 0),
    }


def reset_peaks(index: int) -> None:
    for figure in _figures[index]:
        figure.peak = figure.current


def reset_totals(index: int) -> None:
    for figure in _figures[index]:
        figure.allocated = figure.freed = 0
