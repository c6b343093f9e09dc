"""The protocol of a component, and the ways back from a load that fails."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from multiprocessing.sharedctypes import Synchronized
from typing import Any, Protocol

import torch
from tensordict import TensorDictBase
from torch.nn.parameter import is_lazy

from torchrl_devicefix.state.guards import guard_attributes as guard_attributes
from torchrl_devicefix.state.guards import guard_items
from torchrl_devicefix.state.guards import refill as refill
from torchrl_devicefix.state.host_copies import copy_state
from torchrl_devicefix.state.parent_env import forget_derived
from torchrl_devicefix.state.transaction import needs_guard, on_failure

# A class whose load joins the transaction says so with `_undoes_failed_loads = adds(FIX)(YES)`.
YES: Any = property(lambda self: True)


class Stateful(Protocol):
    """One part of a run. Its owner lists its parts in one dict, by the names under which they are saved."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> object: ...


def save_parts(parts: Mapping[str, Stateful]) -> dict[str, Any]:
    return {name: part.state_dict() for name, part in parts.items()}


def load_parts(parts: Mapping[str, Stateful], saved: Mapping[str, Any]) -> None:
    """A part that was not saved stays as it is."""
    for name, part in parts.items():
        if saved.get(name) is not None:
            part.load_state_dict(saved[name])


def guard(component: Any) -> None:
    """Have a failed transaction give a component its present state again, unless its own load sees to that."""
    if component is not None and not hasattr(type(component), "_undoes_failed_loads") and needs_guard(component):
        # One that cannot give its state now, such as a stepper in mid-accumulation, may still be able to load one.
        with contextlib.suppress(Exception):
            on_failure(component.load_state_dict, copy_state(component.state_dict()))


def guard_module(root: torch.nn.Module) -> None:
    """For modules whose state dict is not all that a load changes. It binds names, or writes into what they hold."""
    modules = [module for module in root.modules() if needs_guard(module)]
    if modules:
        on_failure(forget_derived, root)
    for module in modules:
        guard_contents(vars(module))
        for value in vars(module).values():
            guard_contents(value)
        for tensor in (*module._parameters.values(), *module._buffers.values()):
            guard_contents(tensor)


def guard_contents(value: Any) -> None:
    guard_items(value)
    if isinstance(value, Synchronized):
        on_failure(setattr, value, "value", value.value)
    elif isinstance(value, TensorDictBase):
        on_failure(_drop_new_keys, value, set(value.keys(True, True)))
        for leaf in value.values(True, True):
            guard_contents(leaf)
    elif isinstance(value, torch.Tensor) and not is_lazy(value) and not value.is_meta:
        on_failure(_write_back, value, value.detach().clone())


def _drop_new_keys(group: TensorDictBase, before: set[Any]) -> None:
    for key in set(group.keys(True, True)) - before:
        del group[key]


def _write_back(tensor: torch.Tensor, value: torch.Tensor) -> None:
    if not torch.equal(tensor, value):
        with torch.inference_mode(tensor.is_inference()):
            tensor.detach().copy_(value)
