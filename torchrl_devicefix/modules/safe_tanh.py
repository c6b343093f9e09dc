"""The autograd functions of ``SafeTanhTransform`` are applied without a look at their signatures."""

from __future__ import annotations

from typing import Any

import torch
from torch._C import _are_functorch_transforms_active
from torch._C._functorch import unwrap_if_dead
from torch.compiler import is_compiling
from torchrl.modules.distributions import continuous, utils

from torchrl_devicefix.swap import Fix, StandIn, Upstream, fix

FIX = Fix(
    "modules.fast_tanh",
    "Each squashing by a TanhNormal inspects a Python signature, which takes longer than the arithmetic.",
    remedy="The same autograd functions are applied directly.",
    not_needed="swap.needs:native_apply",
)
StandIn(FIX, continuous.SafeTanhTransform, wraps=("_call", "_inverse"))


class AppliedDirectly(continuous.SafeTanhTransform):
    @fix(FIX)
    def _call(self, upstream: Upstream, x: torch.Tensor) -> torch.Tensor:
        return _applied(continuous.safetanh_noeps, utils._SafeTanhNoEps, upstream, x)

    @fix(FIX)
    def _inverse(self, upstream: Upstream, y: torch.Tensor) -> torch.Tensor:
        return _applied(continuous.safeatanh_noeps, utils._SafeaTanhNoEps, upstream, y)


def _applied(apply: Any, function: Any, upstream: Upstream, value: torch.Tensor) -> torch.Tensor:
    if is_compiling() or _are_functorch_transforms_active() or type(value) is not torch.Tensor:
        return upstream(value)
    if getattr(apply, "__self__", None) is not function:  # it has been patched
        return upstream(value)
    return super(torch.autograd.Function, function).apply(unwrap_if_dead(value))  # type: ignore[misc]
