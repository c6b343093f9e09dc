"""Fused kernels whose backward pass has no derivative of its own."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.utils._pytree import tree_map_only


def only_once(value: Any, message: str) -> Any:
    """The tensors in ``value``, such that differentiating their gradients raises."""

    def guarded(tensor: torch.Tensor) -> torch.Tensor:
        if not (is_plain(tensor) and tensor.requires_grad):
            return tensor
        return _hooked(tensor, functools.partial(_guard_gradient, message))

    return tree_map_only(torch.Tensor, guarded, value) if torch.is_grad_enabled() else value


def is_plain(tensor: torch.Tensor) -> bool:
    """Not a subclass, such as those that the compiler traces with."""
    return type(tensor) in (torch.Tensor, torch.nn.Parameter)


def _hooked(tensor: torch.Tensor, hook: Any) -> torch.Tensor:
    view = tensor.view_as(tensor)  # so that the tensor's other uses do not meet the hook
    view.register_hook(hook)
    return view


def _guard_gradient(message: str, gradient: torch.Tensor | None) -> torch.Tensor | None:
    if gradient is None or not gradient.requires_grad:
        return None
    return _hooked(gradient, functools.partial(_refuse, message))


def _refuse(message: str, _: torch.Tensor) -> None:
    raise NotImplementedError(message)
