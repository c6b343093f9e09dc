"""Tensors in ``distribution_kwargs`` follow their module.

The targets are tensordict's classes, because torchrl's actors inherit the attribute and are often built from them.
"""

from __future__ import annotations

from typing import Any

from tensordict.nn import ProbabilisticTensorDictModule, TensorDictSequential
from torch import nn

from torchrl_devicefix.modules.moves import Move, assigned_move, move_attributes, weightless_parts
from torchrl_devicefix.swap import Fix, Upstream, fix

FIX = Fix(
    "modules.distribution_bounds",
    "Tensors in distribution_kwargs keep their device and dtype when the actor is moved or cast.",
    remedy="They follow the actor.",
)


def move_bounds(module: nn.Module, fn: Move) -> None:
    if isinstance(module, ProbabilisticTensorDictModule):
        move_attributes(module, fn, "distribution_kwargs")


class ProbabilisticBounds(ProbabilisticTensorDictModule):
    @fix(FIX)
    def _apply(self, upstream: Upstream, fn: Move, *args: Any, **kwargs: Any) -> Any:
        result = upstream(fn, *args, **kwargs)
        move_bounds(self, fn)
        return result


class SequenceBounds(TensorDictSequential):
    @fix(FIX)
    def _load_from_state_dict(
        self, upstream: Upstream, state: Any, prefix: str, metadata: Any, *args: Any, **kwargs: Any
    ) -> None:
        move = assigned_move(self, state, prefix, metadata)
        upstream(state, prefix, metadata, *args, **kwargs)
        if move is not None:
            for module in weightless_parts(self):
                move_bounds(module, move)
