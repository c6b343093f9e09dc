"""Seeing a load with ``assign=True`` as the move that it is."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from torchrl_devicefix.devices.specs import follow

Move = Callable[[torch.Tensor], torch.Tensor]


def move_attributes(module: nn.Module, fn: Move, *names: str) -> None:
    # Through vars(), because tensordict's modules look up a missing attribute on the module that they wrap.
    attributes = vars(module)
    attributes.update({name: follow(attributes[name], fn) for name in names if name in attributes})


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
