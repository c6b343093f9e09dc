"""What a checkpoint from an accelerator needs in a process that has not started one, or has none."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.optim import Optimizer
from torchrl import checkpoint

from torchrl_devicefix.devices.backends import IN_TREE, start
from torchrl_devicefix.swap import Fix, Upstream, fix

FIX = Fix(
    "trainers.from_accelerator",
    "A seed that CUDA has queued overrides loaded random streams, and a capturable optimizer cannot go on on the CPU.",
    after="torchrl.checkpoint",
    remedy="The loaded streams hold, and such an optimizer stops being capturable.",
)


class StreamsAfterQueuedSeeds(checkpoint.GlobalRNGState):
    @fix(FIX)
    def load_state_dict(self, upstream: Upstream, state_dict: Mapping[str, Any]) -> None:
        for name in IN_TREE:
            if f"torch_{name}" in state_dict and getattr(torch, name).is_available():
                start(name)
        upstream(state_dict)


class CheckpointOnTheHost(checkpoint.Checkpoint):
    @fix(FIX)
    def load(self, upstream: Upstream, *args: Any, **kwargs: Any) -> Any:
        result = upstream(*args, **kwargs)
        fit_optimizers(self.components.values())
        return result


def fit_optimizers(holders: Iterable[object]) -> None:
    """An optimizer's state brings its options along, and torch refuses ``capturable`` on the CPU at the next step."""
    for holder in holders:
        for optimizer in (holder, *getattr(holder, "__dict__", {}).values()):
            for group in optimizer.param_groups if isinstance(optimizer, Optimizer) else ():
                if group.get("capturable") and all(weight.is_cpu for weight in group["params"]):
                    group["capturable"] = False
