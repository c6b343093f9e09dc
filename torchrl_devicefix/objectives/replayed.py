"""The calls of losses and of value estimators are replayed."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torchrl.objectives as stock
from torchrl.objectives import deprecated
from torchrl.objectives.value import ValueEstimatorBase

from torchrl_devicefix.replaying import calls
from torchrl_devicefix.swap import Fix, Upstream, fix_function

LOSSES = Fix(
    "replaying.losses",
    "Most of a loss's call goes to tensordicts, swapped parameters, vmap and distribution objects.",
    remedy="Its torch calls are recorded and replayed, with the same results and gradients.",
)
ESTIMATORS = Fix(
    "replaying.estimators",
    "Most of a value estimator's call on a small batch goes to tensordicts and vmap.",
    remedy="Its torch calls are recorded and replayed, with the same results.",
)


def _replaying(fix: Fix, method: str) -> Callable[..., Any]:
    def replay(self: Any, upstream: Upstream, /, *args: Any, **kwargs: Any) -> Any:
        return calls.call(fix, self, method, upstream, args, kwargs)

    return replay


def _terms() -> list[tuple[Any, str]]:
    """The methods such as ``actor_loss``, which scripts call in place of the loss."""
    exported = {cls for module in (stock, deprecated) for _, cls in inspect.getmembers(module, inspect.isclass)}
    losses = {cls for cls in exported if issubclass(cls, stock.LossModule)}
    return [
        (cls, name)
        for cls in sorted(losses, key=lambda cls: cls.__name__)
        for name, entry in vars(cls).items()
        if name.endswith("loss") and not name.startswith("_") and inspect.isfunction(entry)
    ]


_BASES: list[tuple[Fix, Any]] = [(LOSSES, stock.LossModule), (ESTIMATORS, ValueEstimatorBase)]
for _fix, _base in _BASES:
    fix_function(_fix, "__call__", _base)(_replaying(_fix, "__call__"))
    fix_function(_fix, "_apply", _base)(calls.forget_and_move)
for _loss, _name in _terms():
    fix_function(LOSSES, _name, _loss)(_replaying(LOSSES, f"{_loss.__name__}.{_name}"))
