"""Losses whose forward pass spells out float32, or relies on the batch having a device."""

from __future__ import annotations

from typing import Any

import torch
import torchrl.objectives as stock

from torchrl_devicefix.devices.backends import is_accelerator
from torchrl_devicefix.devices.location import weights_device
from torchrl_devicefix.objectives.constants import at_least_single, widened
from torchrl_devicefix.objectives.recasting import Recast, dtype_of, run_in
from torchrl_devicefix.objectives.subclasses import inherit_forward
from torchrl_devicefix.swap import Fix, Upstream, fix

FIX = Fix(
    "losses.forward",
    "Some losses compute in float32 whatever they were cast to, or need the batch to have a device of its own.",
    remedy="They compute in their networks' dtype, on any batch.",
)


class GAILForward(stock.GAILLoss):
    @fix(FIX)
    def forward(self, upstream: Upstream, *args: Any, **kwargs: Any) -> Any:
        return run_in(dtype_of(self), stock.GAILLoss.__module__, upstream, *args, **kwargs)


class RNDForward(stock.RNDLoss):
    @fix(FIX)
    def forward(self, upstream: Upstream, *args: Any, **kwargs: Any) -> Any:
        return run_in(dtype_of(self.predictor_network), stock.RNDLoss.__module__, upstream, *args, **kwargs)


# The float32 in these two is a step up from half precision, and only wrong for float64.
class WorldModelForward(stock.WorldModelLoss):
    @fix(FIX)
    def forward(self, upstream: Upstream, *args: Any, **kwargs: Any) -> Any:
        return run_in(at_least_single(dtype_of(self)), stock.WorldModelLoss.__module__, upstream, *args, **kwargs)


class DreamerV3ModelForward(stock.DreamerV3ModelLoss):
    @fix(FIX)
    def forward(self, upstream: Upstream, *args: Any, **kwargs: Any) -> Any:
        return run_in(at_least_single(dtype_of(self)), stock.DreamerV3ModelLoss.__module__, upstream, *args, **kwargs)


class ExponentialQuadraticForward(stock.ExponentialQuadraticCost):
    @fix(FIX)
    def forward(self, upstream: Upstream, tensordict: Any) -> Any:
        moments = tensordict.select(self.tensor_keys.loc, self.tensor_keys.scale)
        return upstream(moments.apply(widened))  # its factorisations have no half-precision kernels


class DistributionalDQNForward(stock.DistributionalDQNLoss):
    @fix(FIX)
    def forward(self, upstream: Upstream, input_tensordict: Any) -> Any:
        device = weights_device(self, or_first=True)
        if input_tensordict.device is not None or not is_accelerator(device):
            return _project(self, upstream, input_tensordict)
        # Upstream projects on the CPU, and sends the result to the batch's device.
        batch = input_tensordict.to(device)
        losses = _project(self, upstream, batch)
        priority = self.tensor_keys.priority
        input_tensordict.set(priority, batch.get(priority), inplace=True)
        return losses


def _project(loss: Any, forward: Upstream, batch: Any) -> Any:
    dtype, module = dtype_of(loss), stock.DistributionalDQNLoss.__module__
    if dtype == at_least_single(dtype):
        return run_in(dtype, module, forward, batch)
    if torch.compiler.is_compiling():
        return forward(batch)
    return Recast(module, dtype, torch.float32).run(forward, batch)  # or gamma times the support would be rounded


inherit_forward(FIX)
