"""Copies of state that no later step changes and that load on any machine."""

from __future__ import annotations

import copy
from typing import Any

import torch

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
