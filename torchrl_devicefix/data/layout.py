"""What a buffer and its storages tell each other during a save or a load. torchrl's methods have no argument for it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch

from torchrl_devicefix.swap import Fix

STATE = Fix(
    "buffers.state",
    "Replay buffers lose order, priorities or steps in a save, or do not load empty, used or on another device.",
    source="data.buffers",
    remedy="They go on as the unbroken buffer would, keep their own settings, and load whole or not at all.",
)


@dataclass
class Layout:
    """How the saved rows of one storage are laid into the loading one."""

    cursor: int | None = None  # the saved round-robin writer's
    was_full: bool | None = None  # None where stock torchrl wrote the state
    rows: int | None = None  # None until a storage of torchrl's has taken them
    shift: int = 0
    grown: bool = False

    def settle(self, rows: int, saved_capacity: int | None, capacity: int) -> None:
        """A ring that was full is unrolled, oldest row first, into a storage that has more room."""
        if rows > capacity:
            raise ValueError(f"The saved replay buffer holds {rows} rows, and this storage has room for {capacity}.")
        self.rows = rows
        if self.cursor is not None:
            was_full = self.cursor < rows == (saved_capacity or rows) if self.was_full is None else self.was_full
            self.grown = was_full and rows < capacity
            self.shift = self.cursor if self.grown else 0
            self.cursor = rows if self.grown else self.cursor % capacity

    def runs(self) -> list[tuple[slice, slice]]:
        """Pairs of the saved rows and the slots that they go to."""
        rows, shift = self.rows or 0, self.shift
        pairs = [(slice(shift, rows), slice(0, rows - shift)), (slice(0, shift), slice(rows - shift, rows))]
        return [(saved, slots) for saved, slots in pairs if saved.start < saved.stop]

    def renumbered(self, slots: torch.Tensor, width: int = 1) -> torch.Tensor:
        """``width`` is the number of slots in a row."""
        return (slots - self.shift * width) % ((self.rows or 1) * width)

    def reordered(self, by_slot: torch.Tensor, width: int = 1) -> torch.Tensor:
        return by_slot[: (self.rows or 0) * width].roll(-self.shift * width)


_layouts: ContextVar[Mapping[int, Layout] | None] = ContextVar("layouts", default=None)
held_rows_only: ContextVar[bool] = ContextVar("held_rows_only", default=False)


@contextlib.contextmanager
def within_buffer(layouts: Mapping[int, Layout]) -> Iterator[None]:
    """``layouts`` has one for each storage, by its id. A save has none."""
    with setting(_layouts, layouts):
        yield


def is_within_buffer() -> bool:
    return _layouts.get() is not None


def layout_of(storage: object) -> Layout:
    """The rows of a storage that is loaded by itself keep their slots, since no writer would follow them."""
    return (_layouts.get() or {}).get(id(storage)) or Layout()


@contextlib.contextmanager
def setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
