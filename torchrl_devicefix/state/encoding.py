"""Tensordicts, and whatever else a buffer holds, as lists and tensors that a plain ``torch.load`` accepts."""

from __future__ import annotations

from collections.abc import Callable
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

from torchrl_devicefix.devices.backends import CPU, named
from torchrl_devicefix.state import codec, migrations
from torchrl_devicefix.state.classes import class_name, find_class

Place = Callable[[torch.device], torch.device | None]
SCALARS = (type(None), bool, int, float, str)


def encode(value: Any, leaf: Callable[[torch.Tensor], torch.Tensor] = torch.Tensor.detach) -> Any:
    """``leaf`` gives what is kept of each tensor. An object that is no data is left for pickle."""

    def inner(item: Any) -> Any:
        return encode(item, leaf)

    if type(value) in SCALARS:
        return value
    if isinstance(value, UnbatchedTensor):
        return ["unbatched", inner(value._base_tensor()), list(value.batch_size)]
    if isinstance(value, torch.Tensor):
        return ["tensor", leaf(value), str(value.device)]
    if isinstance(value, NonTensorData):
        return ["shared", encode(value.data), list(value.batch_size)]
    if isinstance(value, MetaData):
        return ["metadata", list(class_name(type(value))), encode(value.data), list(value.batch_size)]
    if isinstance(value, LazyStackedTensorDict):
        kind = "values" if isinstance(value, NonTensorStack) else "stack"
        return [kind, [inner(row) for row in value.tensordicts], value.stack_dim]
    if is_tensorclass(value):
        name = list(class_name(type(value)))
        return ["class", name, inner(value._tensordict), encode(dict(value._non_tensordict))]
    if isinstance(value, TensorDictBase):
        entries = {key: inner(item) for key, item in value.items()}
        device = None if value.device is None else str(value.device)
        return ["tensordict", entries, list(value.batch_size), value._maybe_names(), device]
    if type(value) is dict:
        return ["dict", [[encode(key), inner(item)] for key, item in value.items()]]
    if type(value) in (list, tuple):
        return [type(value).__name__, [inner(item) for item in value]]
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return ["namedtuple", list(class_name(type(value))), [inner(item) for item in value]]
    try:
        return ["bytes", codec.dumps(value)]
    except codec.NotPlainError:
        return ["object", value]


def decode(code: Any, place: Place | None = None) -> Any:
    """With ``place``, tensors are copied to the device that it gives for the one they were saved on."""

    def inner(item: Any) -> Any:
        return decode(item, place)

    match code:
        case ["tensor", tensor, device]:
            return _copy(tensor, place(named(device)) or CPU) if place else tensor
        case ["unbatched", tensor, batch_size]:
            return UnbatchedTensor(inner(tensor), batch_size=batch_size)
        case ["metadata", name, data, batch_size]:
            return (find_class(name, is_tensorclass) or MetaData)(inner(data), batch_size=batch_size)
        case ["shared", data, batch_size]:
            return NonTensorData(inner(data), batch_size=batch_size)
        case ["values", rows, dim]:
            return NonTensorStack(*map(inner, rows), stack_dim=dim)
        case ["stack", rows, dim]:
            return LazyStackedTensorDict(*map(inner, rows), stack_dim=dim)
        case ["class", name, tensors, others]:
            return _class_named(name, is_tensorclass)._from_tensordict(inner(tensors), inner(others))
        case ["tensordict", entries, batch_size, names, device]:
            device = place(named(device)) if place and device else None
            return TensorDict({key: inner(item) for key, item in entries.items()}, batch_size, device, names)
        case ["dict", pairs]:
            return {inner(key): inner(item) for key, item in pairs}
        case ["list", items]:
            return list(map(inner, items))
        case ["tuple", items]:
            return tuple(map(inner, items))
        case ["namedtuple", name, items]:
            return tuple.__new__(_class_named(name, codec.is_namedtuple), map(inner, items))
        case ["bytes", data]:
            return codec.loads(data)
        case ["object", value]:
            return value
    if type(code) not in SCALARS:
        raise ValueError(f"The state is damaged: it holds an unknown {type(code).__name__}.")
    return code


def encode_tensordict(data: Any) -> Any:
    """With copies on the host, which no later step changes."""
    return encode(data, lambda tensor: on_host(tensor.detach()))


def decode_tensordict(code: Any) -> TensorDictBase:
    """On the host, and without a ``device``."""
    return decode(migrations.tensordict_from_version_2(code) if isinstance(code, dict) else code, lambda _: None)


def on_host(tensor: torch.Tensor) -> torch.Tensor:
    return _copy(tensor, CPU)


def fits_a_state_dict(value: Any) -> bool:
    """Whether torchrl's own state dict holds all of this. It drops text, names and classes."""
    if type(value) is TensorDict:
        return not value._maybe_names() and all(map(fits_a_state_dict, value.values()))
    return isinstance(value, torch.Tensor)


def _copy(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    return tensor.detach().to(device, copy=True).requires_grad_(tensor.requires_grad)


def _class_named(name: list[str], fits: Callable[[type], bool]) -> Any:
    if (cls := find_class(name, fits)) is None:
        raise ValueError(f"The state holds a {'.'.join(name)}. Import that class before loading.")
    return cls
