"""Copies of state that no later step changes and that load on any machine."""

from __future__ import annotations

import copy
from typing import Any

import torch
from tensordict import (
    LazyStackedTensorDict,
    MetaData,
    NonTensorData,
    NonTensorStack,
    TensorDict,
    TensorDictBase,
    UnbatchedTensor,
    is_tensorclass,
)
from torch.utils._pytree import SUPPORTED_NODES

from torchrl_devicefix.devices.backends import CPU


def copy_state(state: Any, device: torch.device | None = CPU) -> Any:
    """Copy the containers and tensors of a state dict to ``device``, or each on its own device if that is ``None``."""
    if isinstance(state, torch.Tensor):
        if torch.nn.parameter.is_lazy(state) or state.is_meta:
            return state
        return state.detach().to(device or state.device, copy=True)
    if isinstance(state, dict):
        copied = copy.copy(state)  # keeps a state dict's _metadata
        copied.update((key, copy_state(value, device)) for key, value in state.items())
        return copied
    if type(state) in (list, tuple):
        return type(state)(copy_state(value, device) for value in state)
    return state


def without_devices(state: Any) -> Any:
    """Blank the devices that the state dicts of tensordicts name. The tensors are shared with ``state``."""
    if not isinstance(state, dict):
        return state
    copied: Any = copy.copy(state)
    copied.update((key, None if key == "__device" else without_devices(item)) for key, item in state.items())
    if hasattr(state, "_metadata"):
        copied._metadata = copy_state(state._metadata)
        for entry in copied._metadata.values():
            if isinstance(entry, dict) and "device" in entry:
                entry["device"] = None
    return copied


def encode_tensordict(data: Any) -> Any:
    """Turn a tensordict into dicts and host tensors, which ``torch.load(weights_only=True)`` accepts."""
    if isinstance(data, UnbatchedTensor):
        return {"unbatched": copy_state(data._base_tensor()), "batch_size": list(data.batch_size)}
    if isinstance(data, torch.Tensor):
        return copy_state(data)
    if isinstance(data, NonTensorData):
        return {"value": data.data, "batch_size": list(data.batch_size)}
    if isinstance(data, MetaData):
        return {"value": data.data, "batch_size": list(data.batch_size), "class": _name_of(type(data))}
    if is_tensorclass(data) and not isinstance(data, NonTensorStack):
        fields = encode_tensordict(data._tensordict)
        return {"class": _name_of(type(data)), "fields": fields, "other_fields": dict(data._non_tensordict)}
    if isinstance(data, LazyStackedTensorDict):
        rows = [encode_tensordict(row) for row in data.tensordicts]
        return {"rows": rows, "dim": data.stack_dim, "non_tensor": isinstance(data, NonTensorStack)}
    entries = {key: encode_tensordict(value) for key, value in data.items()}
    return {"entries": entries, "batch_size": list(data.batch_size), "names": data._maybe_names()}


def decode_tensordict(encoded: Any) -> TensorDictBase:
    if isinstance(encoded, torch.Tensor):
        return encoded.clone()
    if "unbatched" in encoded:
        return UnbatchedTensor(encoded["unbatched"].clone(), batch_size=encoded["batch_size"])
    if "value" in encoded:
        cls = (_class_named(encoded["class"]) or MetaData) if "class" in encoded else NonTensorData
        return cls(encoded["value"], batch_size=encoded["batch_size"])
    if "fields" in encoded:
        fields, cls = decode_tensordict(encoded["fields"]), _class_named(encoded["class"])
        return fields if cls is None else cls._from_tensordict(fields, dict(encoded["other_fields"]))
    if "rows" in encoded:
        stack = NonTensorStack if encoded["non_tensor"] else LazyStackedTensorDict
        return stack(*map(decode_tensordict, encoded["rows"]), stack_dim=encoded["dim"])
    entries = {key: decode_tensordict(value) for key, value in encoded["entries"].items()}
    return TensorDict(entries, encoded["batch_size"], names=encoded["names"])


def _name_of(cls: type) -> str:
    return f"{cls.__module__.replace('__mp_main__', '__main__')}:{cls.__qualname__}"  # a spawned worker's script


def _class_named(name: str) -> Any:
    """The newest tensorclass of this name, also one that a function defines. Nothing is imported."""
    return next((cls for cls in reversed(SUPPORTED_NODES) if _name_of(cls) == name and is_tensorclass(cls)), None)
