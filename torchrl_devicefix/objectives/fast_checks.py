"""PPO compares two equal shapes without broadcasting them."""

from __future__ import annotations

from typing import Any

import torch
from torchrl.objectives import ppo

from torchrl_devicefix.swap import Fix, StandIn, Upstream, fix_function

FIX = Fix(
    "losses.fast_checks",
    "PPO checks the shape of its advantage with torch's symbolic broadcasting at every call.",
    remedy="Equal shapes pass at once.",
)
StandIn(FIX, ppo, wraps=("_check_advantage_broadcast",))


@fix_function(FIX, "_check_advantage_broadcast", ppo)
def _check_unless_equal(upstream: Upstream, advantage: Any, log_weight: Any) -> None:
    are_tensors = type(advantage) is type(log_weight) is torch.Tensor and not torch.compiler.is_compiling()
    if not are_tensors or advantage.shape != log_weight.shape:
        upstream(advantage, log_weight)
