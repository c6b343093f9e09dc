"""Drop-in actors, whose specs and distribution bounds follow them with the swap off."""

from __future__ import annotations

from typing import Any

import torchrl.modules as stock
from torch import nn

from torchrl_devicefix.modules import distribution_bounds, given_spec, specs
from torchrl_devicefix.modules.moves import Move, assigned_move


class SafeModule(specs.SafeModuleSpecs):
    """``torchrl.modules.SafeModule`` whose spec follows every move."""


class Actor(stock.Actor, SafeModule):
    """``torchrl.modules.Actor`` whose spec follows every move."""


class SafeProbabilisticModule(specs.ProbabilisticSpecs, distribution_bounds.ProbabilisticBounds):
    """``torchrl.modules.SafeProbabilisticModule`` whose spec and distribution bounds follow every move."""


class QValueModule(specs.QValueSpecs):
    """``torchrl.modules.QValueModule`` whose spec follows every move."""


class DistributionalQValueModule(stock.DistributionalQValueModule, QValueModule):
    """``torchrl.modules.DistributionalQValueModule`` whose spec follows every move."""


class TanhModule(specs.TanhSpecs, given_spec.TanhGivenSpec):
    """``torchrl.modules.TanhModule`` with a spec of its own, which follows every move."""


class DecisionTransformerInferenceWrapper(specs.DecisionTransformerSpecs):
    """``torchrl.modules.DecisionTransformerInferenceWrapper`` whose spec follows every move."""


class SafeSequential(stock.SafeSequential, specs.SequenceSpecs, distribution_bounds.SequenceBounds, SafeModule):
    """``torchrl.modules.SafeSequential`` whose specs and distribution bounds follow every move."""

    def _apply(self, fn: Move, *args: Any, **kwargs: Any) -> Any:
        # Actors build their heads from upstream's classes, which follow nothing with the swap off.
        result = super()._apply(fn, *args, **kwargs)
        for part in nn.Module.modules(self.module):
            specs.move_spec(part, fn)
            distribution_bounds.move_bounds(part, fn)
        return result


class ProbabilisticActor(stock.ProbabilisticActor, SafeSequential):
    """``torchrl.modules.ProbabilisticActor`` whose specs and distribution bounds follow every move."""


class QValueActor(stock.QValueActor, SafeSequential):
    """``torchrl.modules.QValueActor`` whose specs follow every move."""


class DistributionalQValueActor(stock.DistributionalQValueActor, QValueActor):
    """``torchrl.modules.DistributionalQValueActor`` whose specs follow every move."""

    def _load_from_state_dict(self, state: Any, prefix: str, metadata: Any, *args: Any, **kwargs: Any) -> None:
        # The head has a buffer, so its sequence leaves the load to it; but it is of upstream's class.
        if (move := assigned_move(self, state, prefix, metadata)) is not None:
            specs.move_spec(self.module[-1], move)
        super()._load_from_state_dict(state, prefix, metadata, *args, **kwargs)
