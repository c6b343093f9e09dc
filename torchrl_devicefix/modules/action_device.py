"""Exploration modules work on the device of the action, and draw their random numbers there.

Upstream works on the device of the module's buffers. Those stay put, since collectors and weight updates hold
references to them; a call with an action from elsewhere runs on a short-lived twin of the module.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
import torchrl.modules as stock
from torch import nn
from torchrl.envs.utils import ExplorationType, exploration_type

from torchrl_devicefix.devices.backends import CPU, is_capturing
from torchrl_devicefix.devices.specs import place
from torchrl_devicefix.modules.masks import action_spec, refresh_mask
from torchrl_devicefix.swap import Fix, Upstream, fix

FIX = Fix(
    "exploration.action_device",
    "Exploration modules raise on actions from another device, or draw their noise on the wrong one.",
    remedy="They work and draw on the action's device, with no `device=`.",
)


def _explored_action(tensordict: Any, key: Any) -> torch.Tensor | None:
    """The action, if this call explores."""
    if exploration_type() not in (ExplorationType.RANDOM, None):
        return None
    action = tensordict.get(key, None)
    return action if isinstance(action, torch.Tensor) else None


def _twin(module: nn.Module, device: torch.device, *buffers: str) -> Any:
    """A shallow copy of ``module`` with the named buffers on ``device``."""
    twin = object.__new__(type(module))
    moved = {name: _brought_to(device, getattr(module, name)) for name in buffers}
    vars(twin).update(vars(module), _buffers={**module._buffers, **moved}, _modules=dict(module._modules))
    vars(twin).update({name: value for name, value in moved.items() if name in vars(module)})
    return twin


def _brought_to(device: torch.device, tensor: torch.Tensor) -> torch.Tensor:
    if tensor.device == device:
        return tensor
    if tensor.numel() == 0:
        return torch.empty_like(tensor, device=device)
    if tensor.device == CPU and is_capturing(device):
        raise RuntimeError(
            f"An exploration module on the CPU cannot be captured in a graph on {device}: every replay would use the "
            f"epsilon or sigma of the capture. Move the module with .to({str(device)!r})."
        )
    if tensor.ndim == 0 and tensor.device == CPU and not tensor.requires_grad:  # a fill needs no upload
        return torch.full((), tensor.item(), dtype=tensor.dtype, device=device)
    return tensor.to(device)


def _in_spec_dtype(explored: torch.Tensor, action: torch.Tensor, spec: Any) -> torch.Tensor:
    """Undo the promotion of a half-precision action by float32 noise, if the spec asks for half precision."""
    half = action.dtype in (torch.float16, torch.bfloat16)
    return explored.to(action.dtype) if half and spec is not None and spec.dtype == action.dtype else explored


class EGreedyDevice(stock.EGreedyModule):
    @fix(FIX)
    def forward(self, upstream: Upstream, tensordict: Any) -> Any:
        action, spec = _explored_action(tensordict, self.action_key), action_spec(self)
        if action is None or spec is None or action.is_meta or self.eps.device == spec.device == action.device:
            return upstream(tensordict)
        refresh_mask(self)
        twin = _twin(self, action.device, "eps")
        twin._spec = place(spec, action.device)
        if twin._spec.device != action.device:  # it was built on the meta device
            return upstream(tensordict)
        return stock.EGreedyModule.forward(twin, tensordict)


class GaussianDevice(stock.AdditiveGaussianModule):
    @fix(FIX)
    def _add_noise(self, upstream: Upstream, action: torch.Tensor) -> torch.Tensor:
        if self.mean.device == action.device:
            explored = upstream(action)
        else:
            twin = _twin(self, action.device, "mean", "std", "sigma")
            explored = stock.AdditiveGaussianModule._add_noise(twin, action)
        return _in_spec_dtype(explored, action, action_spec(self))


class OrnsteinUhlenbeckDevice(stock.OrnsteinUhlenbeckProcessModule):
    @fix(FIX)
    def forward(self, upstream: Upstream, tensordict: Any) -> Any:
        process = self.ou
        action = _explored_action(tensordict, process.key)
        if action is None:
            return upstream(tensordict)
        device = action.device
        array_offset = isinstance(process.x0, np.ndarray) and device != CPU
        if self.eps.device == process._empty_tensor_device.device == device and not array_offset:
            result = upstream(tensordict)
        else:
            twin = _twin(self, device, "eps")
            twin.ou = _twin(process, device, *process._buffers)
            if array_offset:
                twin.ou.x0 = place(torch.as_tensor(process.x0), device)
            result = stock.OrnsteinUhlenbeckProcessModule.forward(twin, tensordict)
        explored = result.get(process.key)
        if explored.dtype != action.dtype:
            result.set(process.key, _in_spec_dtype(explored, action, self.spec.get(process.key, None)))
        return result
