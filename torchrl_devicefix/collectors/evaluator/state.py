"""An Evaluator's state holds the simulations of its env."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torchrl.collectors import Evaluator

from torchrl_devicefix.evaluation.progress import load_progress, save_progress
from torchrl_devicefix.swap import Fix, Upstream, fix

FIX = Fix(
    "evaluator.state",
    "A resumed Evaluator repeats its first episodes.",
    remedy="It goes on with the episodes that the unbroken run would have.",
)


class _Evaluator(Evaluator):
    @fix(FIX)
    def state_dict(self, upstream: Upstream) -> dict[str, Any]:
        return save_progress(self, upstream())

    @fix(FIX)
    def load_state_dict(self, upstream: Upstream, state_dict: Mapping[str, Any]) -> None:
        load_progress(self, state_dict, upstream)
