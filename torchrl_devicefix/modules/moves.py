"""Seeing a load with ``assign=True`` as the move that it is."""

from __future__ import annotations

import itertools
import operator
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.distributions import Distribution, Transform

from torchrl_devicefix.devices.specs import follow

Move = Callable[[torch.Tensor], torch.Tensor]


def move_attributes(module: nn.Module, fn: Move, *names: str) -> None:
    # Through vars(), because tensordict's modules look up a missing attribute on the module that they wrap.
    attributes = vars(module)
    attributes.update({name: _followed(attributes[name], fn) for name in names if name in attributes})


def move_device(module: nn.Module, fn: Move, name: str) -> None:
    """Update an attribute that names a device. ``None`` stays, since it means "wherever the data is"."""
    if (device := vars(module).get(name)) is not None:
        start = "cpu" if torch.device(device).type == "meta" else device
        vars(module)[name] = follow(torch.empty(0, dtype=torch.uint8, device=start), fn).device


def _followed(value: Any, fn: Move) -> Any:
    """``follow``, which also looks into the transforms of ``torch.distributions``. They are copied, never changed."""
    if isinstance(value, Transform | Distribution) and not isinstance(value, nn.Module):
        # Both are caches, but an inverse holds its transform under the same name, and holds it strongly.
        fresh: dict[str, Any] = {"_inv": None} if isinstance(vars(value).get("_inv"), weakref.ref) else {}
        fresh |= {"_cached_x_y": (None, None)} if "_cached_x_y" in vars(value) else {}
        held = {name: entry for name, entry in vars(value).items() if name not in fresh}
        if (moved := _followed(held, fn)) is held:
            return value
        twin = object.__new__(type(value))
        vars(twin).update(moved, **fresh)
        return twin
    if isinstance(value, dict):
        entries = {key: _followed(entry, fn) for key, entry in value.items()}
        return value if all(entries[key] is entry for key, entry in value.items()) else entries
    if type(value) in (list, tuple):
        items = [_followed(item, fn) for item in value]
        return value if all(map(operator.is_, items, value)) else type(value)(items)
    return follow(value, fn)


def assigned_move(module: nn.Module, state: Mapping[str, Any], prefix: str, metadata: Mapping[str, Any]) -> Move | None:
    """What a load is about to do to the first tensor of ``module``, if it assigns one."""
    if not metadata.get("assign_to_params_buffers"):
        return None
    for name, old in itertools.chain(module.named_parameters(), module.named_buffers()):
        new = state.get(prefix + name)
        if not isinstance(new, torch.Tensor):
            continue
        if nn.parameter.is_lazy(old) or nn.parameter.is_lazy(new) or old.shape == new.shape:
            device, dtype = new.device, None if new.dtype == old.dtype else new.dtype
            return lambda tensor: tensor.to(device=device, dtype=dtype)
    return None


def weightless_parts(module: nn.Module) -> Iterator[nn.Module]:
    """The descendants that a load tells nothing, as they have no tensors, and that no nearer parent speaks for."""
    for child in module.children():
        if next(itertools.chain(child.parameters(), child.buffers()), None) is None:
            yield from child.modules()
        elif isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from weightless_parts(child)
