"""An Evaluator learns from its hook which trainer it serves, and is saved through it."""

from __future__ import annotations

from typing import Any

from torchrl.collectors import Evaluator
from torchrl.trainers import EvaluatorHook, Trainer

from torchrl_devicefix.evaluation.progress import load_progress, save_progress
from torchrl_devicefix.evaluation.statistics import join_trainer
from torchrl_devicefix.swap import Fix, Upstream, fix

FIX = Fix(
    "evaluator.hook",
    "An Evaluator in a trainer has none of the training env's statistics, and repeats its first episodes on a resume.",
    remedy="Its normalisers take them before each evaluation, unless they have their own, and the hook saves its env.",
)


class _Hook(EvaluatorHook):
    @fix(FIX)
    def register(self, upstream: Upstream, trainer: Trainer, name: str = "evaluator_hook") -> None:
        upstream(trainer, name)
        if isinstance(self.evaluator, Evaluator):
            join_trainer(self.evaluator, getattr(trainer, "collector", None))

    @fix(FIX)
    def state_dict(self, upstream: Upstream) -> dict[str, Any]:
        return save_progress(self.evaluator, upstream()) if isinstance(self.evaluator, Evaluator) else upstream()

    @fix(FIX)
    def load_state_dict(self, upstream: Upstream, state_dict: dict[str, Any]) -> None:
        if isinstance(self.evaluator, Evaluator):
            load_progress(self.evaluator, state_dict, upstream)
        else:
            upstream(state_dict)
