"""An Evaluator learns from its hook which trainer it serves, and is saved through it."""

from __future__ import annotations

from typing import Any

from torchrl.collectors import Evaluator
from torchrl.trainers import EvaluatorHook, Trainer

from torchrl_devicefix.evaluation.evaluator.kept_record import kept_record_of
from torchrl_devicefix.evaluation.evaluator.state import load_with_env, with_env
from torchrl_devicefix.evaluation.statistics.sources import join_trainer
from torchrl_devicefix.swap import Fix, Upstream, fix

FIX = Fix(
    "evaluator.hook",
    "An Evaluator in a trainer has none of the training env's statistics, and repeats its first episodes on a resume.",
    remedy="Its normalisers take them before each evaluation, unless you have frozen them, and the hook saves its env.",
    after="torchrl.trainers",
)


class _Hook(EvaluatorHook):
    @fix(FIX)
    def register(self, upstream: Upstream, trainer: Trainer, name: str = "evaluator_hook") -> None:
        upstream(trainer, name)
        if isinstance(self.evaluator, Evaluator):
            join_trainer(self.evaluator, getattr(trainer, "collector", None))

    @fix(FIX)
    def _trigger(self, upstream: Upstream, step: int) -> bool:
        if isinstance(self.evaluator, Evaluator):
            places = (getattr(self._trainer, name, None) for name in ("save_trainer_file", "checkpoint"))
            kept_record_of(self.evaluator._backend).is_kept_current = any(place is not None for place in places)
        return upstream(step)

    @fix(FIX)
    def state_dict(self, upstream: Upstream) -> dict[str, Any]:
        return with_env(self.evaluator, upstream()) if isinstance(self.evaluator, Evaluator) else upstream()

    @fix(FIX)
    def load_state_dict(self, upstream: Upstream, state_dict: dict[str, Any]) -> None:
        if isinstance(self.evaluator, Evaluator):
            load_with_env(self.evaluator, state_dict, upstream)
        else:
            upstream(state_dict)
