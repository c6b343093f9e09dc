"""A loss's state loads whether or not the loss, or any part of its networks, was compiled on either side."""

from __future__ import annotations

from typing import Any

import torchrl.objectives as stock
from torch._dynamo.eval_frame import OptimizedModule

from torchrl_devicefix.state.compiled_keys import WRAPPED, fitted
from torchrl_devicefix.swap import Fix, Upstream, fix

FIX = Fix(
    "losses.compiled_state",
    "The state of a compiled loss, or of one with compiled networks, does not fit the uncompiled one, nor the reverse.",
    remedy="It loads in both directions, also in a trainer.",
)


def _load_state_dict(self: Any, upstream: Upstream, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
    return upstream(fitted(state_dict, self), *args, **kwargs)


class LoadsCompiledOrNot(stock.LossModule):
    load_state_dict = fix(FIX)(_load_state_dict)

    @fix(FIX)
    def _load_from_state_dict(self, upstream: Upstream, state: dict[str, Any], prefix: str, *args: Any) -> None:
        if prefix:  # the load of a parent
            _fit_in_place(state, prefix, self)
        upstream(state, prefix, *args)


# These two captured LossModule's method when their classes were made.
class SACLoadsCompiledOrNot(stock.SACLoss):
    load_state_dict = fix(FIX)(_load_state_dict)


class CrossQLoadsCompiledOrNot(stock.CrossQLoss):
    load_state_dict = fix(FIX)(_load_state_dict)


# torch hands a wrapped module only the entries that have the wrapper's part in their name.
class _CompiledLoss(OptimizedModule):
    @fix(FIX)
    def load_state_dict(self, upstream: Upstream, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(self._orig_mod, stock.LossModule):
            return self._orig_mod.load_state_dict(state_dict, *args, **kwargs)
        return upstream(state_dict, *args, **kwargs)

    @fix(FIX)
    def _load_from_state_dict(self, upstream: Upstream, state: dict[str, Any], prefix: str, *args: Any) -> None:
        if isinstance(self._orig_mod, stock.LossModule):
            inner = f"{prefix}{WRAPPED}."
            for key in [key for key in state if key.startswith(prefix) and not key.startswith(inner)]:
                state[inner + key.removeprefix(prefix)] = state.pop(key)
        upstream(state, prefix, *args)


def _fit_in_place(state: dict[str, Any], prefix: str, loss: Any) -> None:
    own = {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
    if (renamed := fitted(own, loss)) is not own:
        for key in own:
            del state[prefix + key]
        state.update({prefix + key: value for key, value in renamed.items()})
