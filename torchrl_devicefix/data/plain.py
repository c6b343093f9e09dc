"""Whatever a buffer holds, as lists and tensors that a plain ``torch.load`` accepts. Rows are not copied."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
from tensordict import LazyStackedTensorDict, NonTensorData, NonTensorStack, TensorDict, TensorDictBase, is_tensorclass

from torchrl_devicefix.devices.backends import named
from torchrl_devicefix.state import codec

Place = Callable[[torch.device], torch.device]
SCALARS = (type(None), bool, int, float, str)


def encode(value: Any, leaf: Callable[[torch.Tensor], torch.Tensor] = torch.Tensor.detach) -> Any:
    """``leaf`` gives what is kept of each tensor. An object that is no data is left for pickle."""

    def inner(item: Any) -> Any:
        return encode(item, leaf)

    if type(value) in SCALARS:
        return value
    if isinstance(value, torch.Tensor):
        return ["tensor", leaf(value), str(value.device)]
    if isinstance(value, NonTensorData):
        return ["shared", encode(value.data), list(value.batch_size)]
    if isinstance(value, LazyStackedTensorDict):
        kind = "values" if isinstance(value, NonTensorStack) else "stack"
        return [kind, [inner(row) for row in value.tensordicts], value.stack_dim]
    if is_tensorclass(value):
        name = [type(value).__module__, type(value).__qualname__]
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
        return ["namedtuple", [type(value).__module__, type(value).__qualname__], [inner(item) for item in value]]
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
            return _copy(tensor, place(named(device))) if place else tensor
        case ["shared", data, batch_size]:
            return NonTensorData(inner(data), batch_size=batch_size)
        case ["values", rows, dim]:
            return NonTensorStack(*map(inner, rows), stack_dim=dim)
        case ["stack", rows, dim]:
            return LazyStackedTensorDict(*map(inner, rows), stack_dim=dim)
        case ["class", name, tensors, others]:
            return _find_class(*name).from_tensordict(inner(tensors), inner(others))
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
            return tuple.__new__(_find_class(*name), map(inner, items))
        case ["bytes", data]:
            return codec.loads(data)
        case ["object", value]:
            return value
    if type(code) not in SCALARS:
        raise ValueError(f"The replay buffer's state is damaged: it holds an unknown {type(code).__name__}.")
    return code


def on_host(tensor: torch.Tensor) -> torch.Tensor:
    return _copy(tensor, torch.device("cpu"))


def fits_a_state_dict(value: Any) -> bool:
    """Whether torchrl's own state dict holds all of this. It drops text, names and classes."""
    if type(value) is TensorDict:
        return not value._maybe_names() and all(map(fits_a_state_dict, value.values()))
    return isinstance(value, torch.Tensor)


def _copy(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    return tensor.detach().to(device, copy=True).requires_grad_(tensor.requires_grad)


def _find_class(module: str, name: str) -> Any:
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, part, None)
    if isinstance(found, type) and (is_tensorclass(found) or hasattr(found, "_fields")):
        return found
    kinds = [TensorDictBase, tuple, object]  # a class that a function defines has no name to be found by
    for cls in (cls for kind in kinds for cls in reversed(type.__subclasses__(kind))):
        if (cls.__module__, cls.__qualname__) == (module, name) and (is_tensorclass(cls) or hasattr(cls, "_fields")):
            return cls
    raise ValueError(f"The replay buffer's state holds a {module}.{name}. Import that class before loading.")
