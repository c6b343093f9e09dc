"""The statistics of RND and of value normalisers stay float32. In bfloat16 a count stops at 256."""

from __future__ import annotations

from typing import Any, cast

import torch
from torchrl.envs.transforms.rnd import RunningMeanStd
from torchrl.modules import ValueNorm

from torchrl_devicefix.swap import Fix, Upstream, changed_results, fix_function

FIX = Fix(
    "transforms.running_moments",
    "After a cast to half precision, RND's RunningMeanStd and a value normaliser stop counting, and stall.",
    remedy="Their buffers stay float32.",
)


@fix_function(FIX, "_apply", cast(Any, RunningMeanStd), cast(Any, ValueNorm))
def _apply(self: Any, upstream: Upstream, *args: Any, **kwargs: Any) -> Any:
    before = dict(self._buffers)
    result = upstream(*args, **kwargs)
    for name, old in before.items():
        new = self._buffers[name]
        if new is not None and new.dtype in (torch.bfloat16, torch.float16):
            changed_results(FIX)
            self._buffers[name] = (new if old.is_meta else old).to(new.device, torch.float32)
    return result
