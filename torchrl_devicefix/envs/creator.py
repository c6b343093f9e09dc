"""An EnvCreator loads the state that it saves."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
import torchrl.envs
from tensordict import TensorDictBase

from torchrl_devicefix.state.running_stats import overwrite
from torchrl_devicefix.state.stateful import YES, guard_contents
from torchrl_devicefix.state.transaction import transaction
from torchrl_devicefix.swap import Fix, Upstream, adds, fix

FIX = Fix(
    "envs.creator_state",
    "An EnvCreator cannot load its own state if that holds statistics, such as a VecNorm's.",
    remedy="It loads them, whole or not at all, into the tensors that its envs share.",
)


class _CreatorState(torchrl.envs.EnvCreator):
    _undoes_failed_loads = adds(FIX)(YES)

    @fix(FIX)
    def load_state_dict(self, upstream: Upstream, state_dict: Mapping[str, Any]) -> None:
        if not isinstance(state_dict, Mapping | TensorDictBase):
            raise TypeError(
                f"An EnvCreator's state is a dict from its state_dict(), but got a {type(state_dict).__name__}."
            )
        if self._transform_state_dict is not None:
            with transaction():
                _fill(self._transform_state_dict, state_dict, "")


def _fill(own: Any, saved: Any, prefix: str) -> None:
    """In place, so that the envs which it has made follow, in other processes too."""
    for key, value in saved.items():
        if key not in own.keys():  # noqa: SIM118 - it may be a tensordict
            raise KeyError(f"The state has {prefix}{key}, which this EnvCreator's envs lack.")
        target = own[key]
        if isinstance(target, Mapping | TensorDictBase) and isinstance(value, Mapping | TensorDictBase):
            _fill(target, value, f"{prefix}{key}.")
        elif isinstance(target, torch.Tensor):
            guard_contents(target)
            try:
                overwrite(target, value)
            except (RuntimeError, TypeError) as error:
                raise ValueError(f"The state's {prefix}{key} does not fit this EnvCreator's envs: {error}") from error
        else:
            guard_contents(own)
            own[key] = value
