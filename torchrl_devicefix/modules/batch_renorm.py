"""``BatchRenorm1d`` weighs its correction by its counter over its warm-up, so the counter has to stop there."""

from __future__ import annotations

from typing import Any

import torch
import torchrl.modules as stock

from torchrl_devicefix.swap import Fix, Upstream, changed_results, fix, is_unmarked

FIX = Fix(
    "modules.batch_renorm",
    "BatchRenorm1d multiplies its correction by the number of warm-ups that have passed, so its output runs away.",
    remedy="The correction is applied once, also after loading a counter that has run on.",
)


class _BatchRenorm1d(stock.BatchRenorm1d):
    @fix(FIX)
    def forward(self, upstream: Upstream, x: torch.Tensor) -> torch.Tensor:
        if not self.training or self.warmup_steps <= 0:
            return upstream(x)
        _stop_counter(self)  # a checkpoint's may have run on
        output = upstream(x)
        if is_unmarked(FIX) and _may_have_run_on(self):
            changed_results(FIX)
        _stop_counter(self)
        return output


def _may_have_run_on(layer: Any) -> bool:
    """A counter on a device, or one for each member of an ensemble, is not read."""
    counter = layer.num_batches_tracked
    return not counter.is_cpu or torch._C._functorch.is_batchedtensor(counter) or bool(counter > layer.warmup_steps)


def _stop_counter(layer: Any) -> None:
    counter = layer.num_batches_tracked
    counter.copy_(counter.clamp_max(layer.warmup_steps))  # vmap has no rule for clamp_max_
