"""The entry that the plugin adds to a collector's state. ``docs/collectors.md`` describes the format."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torchrl_devicefix.placement.packed_record import KEY, pack, unpack

VERSION = 1
COUNTERS = ("frames", "iter")


def write(state: dict[str, Any], record: Mapping[str, Any]) -> None:
    state[KEY] = pack(record, VERSION)


def read(state: object, required: tuple[str, ...] = ()) -> dict[str, Any] | None:
    """Check a collector's state and return its record, or ``None`` if stock torchrl wrote it."""
    if not isinstance(state, Mapping):
        raise TypeError(f"A collector's state is a dict from its state_dict(), but got a {type(state).__name__}.")
    if missing := [key for key in (*required, *COUNTERS) if key not in state]:
        raise KeyError(f"The collector's state is incomplete: it lacks {', '.join(map(repr, missing))}.")
    return unpack(state, VERSION, "collector")
