"""Where a set has its items. That follows from its history, and decides the order in which it iterates and pops.

A *layout* is the place at which ``pop`` goes on, followed by a byte for each slot of the set's hash table.
"""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Collection
from typing import Any

import numpy as np

_EMPTY, _VACATED, _TAKEN = 0, 1, 2
_SMALLEST_TABLE, _FINGER_BYTES = 8, 8
# A filler is this plus the slot that it is to take. It is far from the numbers that an env would hold.
_FILLER = 0x13579BDF << 32


class _Header(ctypes.Structure):
    """``PySetObject`` of CPython's setobject.h, after the fields that every object has."""

    _fields_ = [(name, ctypes.c_ssize_t) for name in ("fill", "used", "mask", "table", "hash", "finger")]


class _StopError(Exception):
    pass


class _Stopper(int):
    """Ends an ``update`` at its first item, which comes after the table has grown."""

    __hash__ = int.__hash__

    def __eq__(self, other: object) -> bool:
        raise _StopError


def layout_of(container: set[Any]) -> bytes:
    header = _header_of(container)
    table = ctypes.string_at(header.table, (header.mask + 1) * 2 * ctypes.sizeof(ctypes.c_ssize_t))
    keys, hashes = np.frombuffer(table, np.intp).reshape(-1, 2).T
    slots = (keys != 0) * np.where(hashes == -1, np.uint8(_VACATED), np.uint8(_TAKEN))
    return int(header.finger).to_bytes(_FINGER_BYTES, "little") + slots.tobytes()


def lay_out(container: set[Any], items: Collection[Any], layout: bytes) -> None:
    """Fill an empty set with these items, which are in the order of their slots.

    An item whose hash differs from process to process, as a string's does, goes wherever it now belongs.
    """
    slots = layout[_FINGER_BYTES:]
    if len(slots) < _SMALLEST_TABLE or slots.count(_TAKEN) != len(items):
        raise ValueError("a set is damaged")
    fillers = [_FILLER + slot for slot, state in enumerate(slots) if state != _EMPTY]
    if fillers and len(slots) > _SMALLEST_TABLE:
        _grow(container, len(slots), fillers[0])
    set.update(container, fillers)
    # An item takes the vacated slot on its way, so there is only one of those at a time.
    for filler, item in zip((own for own in fillers if slots[own - _FILLER] == _TAKEN), items, strict=True):
        set.discard(container, filler)
        set.add(container, item)
    for filler in fillers:
        set.discard(container, filler)
    set.update(container, iter(items))  # one may have been equal to a filler
    _header_of(container).finger = int.from_bytes(layout[:_FINGER_BYTES], "little")  # pop masks it before any use


def _grow(container: set[Any], size: int, filler: int) -> None:
    """Before ``update`` takes a dict's keys, it makes the table more than twice as large as they need."""
    set.add(container, filler)
    with contextlib.suppress(_StopError):
        set.update(container, dict.fromkeys([_Stopper(filler), *range(size // 4)]))


def _header_of(container: set[Any]) -> _Header:
    return _Header.from_address(id(container) + object.__basicsize__)
