"""The versioned entry that the plugin adds to a state dict, under a key that stock torchrl ignores.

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


class UnsafeRecordError(ValueError):
    """The record holds an object that ``torch.load(weights_only=True)`` refuses."""


def pack(record: Mapping[str, Any], version: int) -> dict[str, Any]:
    stream = io.BytesIO()
    try:
        torch.save(record, stream)
        _load(stream.getvalue())
    except (pickle.PickleError, TypeError, AttributeError) as error:
        raise UnsafeRecordError("it holds objects other than tensors and plain Python values") from error
    data = bytearray(zlib.compress(stream.getvalue(), 1))  # for the checksum
    return {"version": version, "data": torch.frombuffer(data, dtype=torch.uint8).clone()}


def unpack(state: Mapping[str, Any], version: int, owner: str) -> dict[str, Any] | None:
    """The record in the state of ``owner``, or ``None`` if stock torchrl wrote that state."""
    if KEY not in state:
        return None
    entry = state[KEY]
    if not isinstance(entry, Mapping) or "version" not in entry or not isinstance(entry.get("data"), torch.Tensor):
        raise ValueError(f"The {owner}'s state is truncated: its {KEY!r} entry needs a 'version' and 'data'.")
    if entry["version"] != version:
        raise ValueError(f"The {owner}'s state has format version {entry['version']}; only {version} can be read.")
    try:
        return dict(_load(zlib.decompress(entry["data"].cpu().numpy().tobytes())))
    except zlib.error as error:
        raise ValueError(f"The {owner}'s state is truncated or damaged: {error}.") from error


def _load(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
