"""Lazy layers in a loss: tensors without a shape yet, and the targets that wait for them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import UninitializedTensorMixin, is_lazy  # type: ignore[attr-defined]
from torch.overrides import TorchFunctionMode


def placeholder(lazy: torch.Tensor) -> torch.Tensor:
    """An ordinary empty tensor in the place of a lazy one."""
    return torch.empty(0, device=lazy.device, dtype=lazy.dtype)


class LazyClones(TorchFunctionMode):
    """Targets start as clones, which a lazy buffer refuses."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.clone and is_lazy(args[0]):
            return placeholder(args[0])
        return func(*args, **(kwargs or {}))


def copy_lazy(tensor: Any, memo: dict[int, Any]) -> torch.Tensor:
    """``deepcopy`` refuses a lazy buffer, and drops what a lazy parameter knows, such as the size of its ensemble."""
    if id(tensor) not in memo:
        memo[id(tensor)] = type(tensor)(tensor.requires_grad, tensor.device, tensor.dtype)
    vars(memo[id(tensor)]).update(vars(tensor))
    return memo[id(tensor)]


def deep_copyable(tensor: torch.Tensor) -> torch.Tensor:
    """Let torchrl deep-copy a lazy stand-in. The copy is an ordinary lazy tensor."""
    if not isinstance(tensor, nn.Parameter):
        vars(tensor)["__deepcopy__"] = functools.partial(_new_buffer, tensor.device, tensor.dtype)
    return tensor


def _new_buffer(device: torch.device, dtype: torch.dtype, memo: dict[int, Any]) -> torch.Tensor:
    return nn.UninitializedBuffer(device=device, dtype=dtype)  # type: ignore[call-arg]


def move_lazy(tensor: torch.Tensor, fn: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """Move a lazy tensor in place. torch can neither take one to or from the meta device nor ``to_empty`` it."""
    data = fn(before := placeholder(tensor))
    if torch._has_compatible_shallow_copy_type(before, data):
        tensor.data = data
    else:
        torch._C._swap_tensor_impl(tensor, torch.Tensor._make_subclass(type(tensor), data, tensor.requires_grad))


def fill_waiting_targets(loss: nn.Module) -> None:
    """Copy lazy weights that have come to exist into their targets, which upstream does on first use."""
    for name, targets in loss._modules.items():
        if targets is not None and vars(targets).get("uninitialized_keys"):
            network = name.removeprefix("target_").removesuffix("_params")
            associated = vars(loss)["_has_update_associated"]
            before, associated[network] = associated[network], True  # this is no use that deserves the warning
            try:
                getattr(loss, name)
            finally:
                associated[network] = before


def has_lazy_tensors(loss: nn.Module) -> bool:
    """Calls of losses ask this, so it spares torch's walk with its names and nested generators."""
    modules, met = [loss], {id(loss)}
    for module in modules:
        for table in (module._parameters, module._buffers):
            for tensor in table.values():
                if isinstance(tensor, UninitializedTensorMixin):
                    return True
        for child in module._modules.values():
            if child is not None and id(child) not in met:
                met.add(id(child))
                modules.append(child)
    return False
