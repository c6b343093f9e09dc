"""Gamma and lambda keep their values. In bfloat16, 0.999 is 1."""

from __future__ import annotations

import importlib
from typing import Any

import torch
import torchrl.objectives as stock
from torch.overrides import TorchFunctionMode
from torchrl.objectives.value import GAE, TD0Estimator, TD1Estimator, TDLambdaEstimator, ValueEstimatorBase, VTrace

from torchrl_devicefix.devices.backends import CPU
from torchrl_devicefix.objectives.constants import at_least_single, constants_kept, widened
from torchrl_devicefix.objectives.recasting import Recast, dtype_of
from torchrl_devicefix.objectives.slots import slots_of
from torchrl_devicefix.objectives.subclasses import inherit_forward
from torchrl_devicefix.swap import Fix, Upstream, changed_results, fix, fix_function

FIX = Fix(
    "losses.discount",
    "Half precision rounds gamma and lambda (0.999 becomes 1), and the meta device loses them.",
    remedy="They stay float32, and keep their values through meta.",
)
# The modules that compare a value with a discounted target through their own name for distance_loss.
_COMPARING = ["a2c", "cql", "crossq", "ddpg", "deprecated", "dqn", "dreamer", "iql", "multiagent.qmixer"]
_COMPARING += ["ppo", "redq", "reinforce", "sac", "td3", "td3_bc", "utils"]


@fix_function(FIX, "distance_loss", stock, *(importlib.import_module(f"{stock.__name__}.{m}") for m in _COMPARING))
def _distance_in_one_dtype(upstream: Upstream, v1: Any, v2: Any, *args: Any, **kwargs: Any) -> Any:
    """A float32 gamma makes the target float32, and torch 2.11 cannot differentiate mse_loss of two dtypes."""
    if isinstance(v1, torch.Tensor) and isinstance(v2, torch.Tensor) and v1.dtype != v2.dtype:
        dtype = torch.result_type(v1, v2)
        v1, v2 = v1.to(dtype), v2.to(dtype)
    return upstream(v1, v2, *args, **kwargs)


class ExactScalars(TorchFunctionMode):
    """Numbers that become tensors are not rounded to a half-precision default dtype, nor, if ``off_meta``, lost."""

    def __init__(self, off_meta: bool = False) -> None:
        super().__init__()
        self._off_meta = off_meta

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func in (torch.tensor, torch.as_tensor) and len(args) == 1 and type(args[0]) in (int, float):
            if isinstance(args[0], float) and kwargs.get("dtype") is None:
                kwargs["dtype"] = at_least_single(torch.get_default_dtype())
            if self._off_meta and torch.device(kwargs.get("device") or torch.get_default_device()).type == "meta":
                kwargs["device"] = CPU
        return func(*args, **kwargs)


def _init_with_discount(self: Any, upstream: Upstream, *args: Any, **kwargs: Any) -> None:
    if torch.get_default_dtype() not in (torch.float16, torch.bfloat16):
        return upstream(*args, **kwargs)
    changed_results(FIX)
    with ExactScalars():
        upstream(*args, **kwargs)


_ESTIMATORS: list[Any] = [TD0Estimator, TD1Estimator, TDLambdaEstimator, GAE, VTrace]
fix_function(FIX, "__init__", *_ESTIMATORS)(_init_with_discount)


class _ValueEstimatorBase(ValueEstimatorBase):
    @fix(FIX)
    def __init__(self, upstream: Upstream, **kwargs: Any) -> None:
        upstream(**kwargs)
        if torch.device(self._device).type == "meta":  # type: ignore[has-type]
            self._device = CPU  # where subclasses make their constants, which a checkpoint may lack

    @fix(FIX)
    def _apply(self, upstream: Upstream, *args: Any, **kwargs: Any) -> Any:
        with constants_kept(slot for slot in slots_of(self) if slot.owner is self):
            return upstream(*args, **kwargs)


class DreamerV3ActorDiscount(stock.DreamerV3ActorLoss):
    @fix(FIX)
    def lambda_target(self, upstream: Upstream, reward: Any, value: Any, continuation: Any = None) -> torch.Tensor:
        if continuation is None:
            return upstream(reward, value)
        return upstream(widened(reward), widened(value), widened(continuation))  # gamma takes the reward's dtype


class DistributionalDQNDiscount(stock.DistributionalDQNLoss):
    __init__ = fix(FIX)(_init_with_discount)


class TdMpc2Discount(stock.TdMpc2Loss):
    __init__ = fix(FIX)(_init_with_discount)

    @fix(FIX)
    def _td_targets(self, upstream: Upstream, next_latent: Any, reward: Any, terminated: Any) -> torch.Tensor:
        return upstream(next_latent, widened(reward), terminated)


def _forward_with_discount_weights(self: Any, upstream: Upstream, *args: Any, **kwargs: Any) -> Any:
    """The weights are gamma times ``ones_like`` of the targets."""
    dtype = dtype_of(self)
    if dtype == at_least_single(dtype) or torch.compiler.is_compiling():
        return upstream(*args, **kwargs)
    source = stock.DreamerValueLoss if isinstance(self, stock.DreamerValueLoss) else stock.DreamerV3ValueLoss
    return Recast(source.__module__, dtype, torch.float32, only=torch.ones_like).run(upstream, *args, **kwargs)


class DreamerValueDiscount(stock.DreamerValueLoss):
    forward = fix(FIX)(_forward_with_discount_weights)


class DreamerV3ValueDiscount(stock.DreamerV3ValueLoss):
    forward = fix(FIX)(_forward_with_discount_weights)


inherit_forward(FIX)
