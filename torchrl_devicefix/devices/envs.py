"""Moving an env that is part of another module, such as a loss or a planner."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from torchrl_devicefix.devices.backends import CPU
from torchrl_devicefix.devices.specs import place

SPECS = ("_input_spec", "_output_spec")


def move_env(env: Any, fn: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """An env casts its data to its own ``device``, which only its own ``to`` changes."""
    if env.device is None:
        return
    was_on_meta = env.device.type == "meta"
    device = fn(torch.empty(0, dtype=torch.uint8, device=CPU if was_on_meta else env.device)).device
    on_meta = device.type == "meta" or any(tensor.is_meta for tensor in (*env.parameters(), *env.buffers()))
    if on_meta or device == env.device:
        return
    if was_on_meta:  # its own `to` would try to copy the specs
        vars(env).update({name: place(vars(env)[name], device) for name in SPECS}, _device=device)
        env.empty_cache()
    else:
        env.to(device)
