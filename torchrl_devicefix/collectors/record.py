"""The entry that the plugin adds to a collector's state. ``docs/collectors.md`` describes the format.

It is one tensor of bytes, because multi-process collectors pass their workers' state through a TensorDict and
checkpoint back ends through encoders of their own, and each changes some Python value on the way.
"""

from __future__ import annotations

import io
import pickle
import zlib
from collections.abc import Mapping
from typing import Any

import torch

KEY = "devicefix"
VERSION = 1


class UnsafeRecordError(ValueError):
    """The record holds an object that ``torch.load(weights_only=True)`` refuses."""


def pack(record: Mapping[str, Any]) -> dict[str, Any]:
    stream = io.BytesIO()
    try:
        torch.save(record, stream)
        _load(stream.getvalue())
    except (pickle.PickleError, TypeError, AttributeError) as error:
        raise UnsafeRecordError("it holds objects other than tensors and plain Python values") from error
    data = bytearray(zlib.compress(stream.getvalue(), 1))  # for the checksum
    return {"version": VERSION, "data": torch.frombuffer(data, dtype=torch.uint8).clone()}


def read(state: object, required: tuple[str, ...]) -> dict[str, Any] | None:
    """Check a collector's state and return its record, or ``None`` if stock torchrl wrote it."""
    if not isinstance(state, Mapping):
        raise TypeError(f"A collector's state is a dict from its state_dict(), but got a {type(state).__name__}.")
    if missing := [key for key in required if key not in state]:
        raise KeyError(f"The collector's state is incomplete: it lacks {', '.join(map(repr, missing))}.")
    if KEY not in state:
        return None
    entry = state[KEY]
    if not isinstance(entry, Mapping) or "version" not in entry or not isinstance(entry.get("data"), torch.Tensor):
        raise ValueError(f"The collector's state is truncated: its {KEY!r} entry needs a 'version' and 'data'.")
    if entry["version"] != VERSION:
        raise ValueError(f"The collector's state has format version {entry['version']}; only {VERSION} can be read.")
    try:
        return dict(_load(zlib.decompress(entry["data"].cpu().numpy().tobytes())))
    except zlib.error as error:
        raise ValueError(f"The collector's state is truncated or damaged: {error}.") from error


def _load(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
