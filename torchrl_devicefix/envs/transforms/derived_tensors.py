"""Transforms that make tensors at first use, from the env's specs or at random."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torchrl.envs.transforms
from torch import Tensor

from torchrl_devicefix.envs.transforms.rollback import Transform
from torchrl_devicefix.state.parent_env import building_parent, env_of
from torchrl_devicefix.swap import Fix, Upstream, fix

FIX = Fix(
    "transforms.derived_tensors",
    "ActionDiscretizer cannot load its own state, and RandomTruncationTransform's horizons stay behind on a move.",
    remedy="The first loads its state, and the second's horizons follow it.",
)
Convert = Callable[[Tensor], Tensor]


class ActionDiscretizer(torchrl.envs.transforms.ActionDiscretizer, Transform):
    """``torchrl.envs.transforms.ActionDiscretizer`` that loads before and after it has read the action spec."""

    @fix(FIX)
    def _load_from_state_dict(self, upstream: Upstream, state: dict[str, Any], prefix: str, *args: Any) -> None:
        # These two are registered when the action spec is first read, and are computed from it.
        if f"{prefix}nvec" in state and (env := env_of(self)) is not None:
            _ = env.input_spec
        state = dict(state)
        for name in ("intervals", "nvec"):
            if (own := self._buffers.get(name)) is None:
                state.pop(prefix + name, None)
            else:
                self._buffers[name] = own.contiguous()  # an expanded tensor cannot be written to
                state.setdefault(prefix + name, own)
        upstream(state, prefix, *args)

    @fix(FIX)
    def _apply(self, upstream: Upstream, fn: Convert, *args: Any, **kwargs: Any) -> Any:
        _convert_attributes(self, fn, "intervals", "jitters")
        return upstream(fn, *args, **kwargs)


class RandomTruncationTransform(torchrl.envs.transforms.RandomTruncationTransform, Transform):
    """``torchrl.envs.transforms.RandomTruncationTransform`` whose horizons follow the env and are its own."""

    @fix(FIX)
    def _apply(self, upstream: Upstream, fn: Convert, *args: Any, **kwargs: Any) -> Any:
        _convert_attributes(self, fn, "_horizons", "_first_episode")
        return upstream(fn, *args, **kwargs)

    @fix(FIX)
    def clone(self, upstream: Upstream) -> Any:
        twin = upstream()
        if not building_parent():
            _convert_attributes(twin, Tensor.clone, "_horizons", "_first_episode")
        return twin


def _convert_attributes(transform: Any, fn: Convert, *names: str) -> None:
    attributes = vars(transform)
    for name in names:
        if isinstance(value := attributes.get(name), Tensor):
            attributes[name] = fn(value)
        elif isinstance(value, list):
            attributes[name] = [fn(tensor) for tensor in value]
