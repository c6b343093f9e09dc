"""A planner plans where it was moved to: its env, the env's specs and its critic go with it."""

from __future__ import annotations

import itertools
from typing import Any

import torch
import torchrl.modules as stock
from torch import nn
from torchrl.envs import EnvBase

from torchrl_devicefix.devices.envs import SPECS, move_env
from torchrl_devicefix.devices.specs import follow
from torchrl_devicefix.modules.moves import Move, assigned_move, move_attributes
from torchrl_devicefix.swap import Fix, Upstream, fix

FIX = Fix(
    "modules.planners",
    "A moved or cast planner leaves its env's device, its specs and its critic behind.",
    remedy="They follow the planner.",
    after="torchrl.modules.planners",
)


def _move_the_rest(planner: Any, fn: Move) -> None:
    move_attributes(planner, fn, "action_spec")
    for module in list(planner.modules()):
        if isinstance(module, EnvBase):
            move_env(module, fn)
            _move_specs(module, fn)
        elif isinstance(critic := vars(module).get("value_network"), nn.Module):  # a value estimator hides it
            _move_with_values(critic, fn)


def _move_specs(env: EnvBase, fn: Move) -> None:
    """What ``move_env`` leaves: a cast, and an env without a device."""
    for name in SPECS:
        if (spec := vars(env).get(name)) is not None and (moved := follow(spec, fn)) is not spec:
            vars(env)[name] = moved.lock_(recurse=True) if spec.is_locked else moved
    env.empty_cache()


def _move_with_values(network: nn.Module, fn: Move) -> None:
    """The planner's state dict could not bring them back from the meta device or from ``to_empty``."""
    if not any(tensor.is_meta for tensor in itertools.chain(network.parameters(), network.buffers())):
        network._apply(lambda tensor: tensor.to(follow(torch.empty(0, dtype=tensor.dtype, device=tensor.device), fn)))


class _PlannerMoves(stock.MPCPlannerBase):
    @fix(FIX)
    def _apply(self, upstream: Upstream, fn: Move, *args: Any, **kwargs: Any) -> Any:
        result = upstream(fn, *args, **kwargs)
        _move_the_rest(self, fn)
        return result

    @fix(FIX)
    def _load_from_state_dict(self, upstream: Upstream, state: Any, prefix: str, metadata: Any, *args: Any) -> None:
        move = assigned_move(self, state, prefix, metadata)
        upstream(state, prefix, metadata, *args)
        if move is not None:  # the env's weights, which are about to be replaced, must not hold it on the meta device
            for env in filter(lambda module: isinstance(module, EnvBase), self.children()):
                env._apply(lambda old: move(torch.empty_like(old, device="cpu") if old.is_meta else old))
            _move_the_rest(self, move)


def _planning(self: Any, upstream: Upstream, tensordict: Any) -> torch.Tensor:
    device = self.action_spec.device  # upstream makes its candidates on the batch's device, which need not be set
    return upstream(tensordict.to(device) if tensordict.device is None and device is not None else tensordict)


class _CEM(stock.CEMPlanner):
    planning = fix(FIX)(_planning)


class _MPPI(stock.MPPIPlanner):
    planning = fix(FIX)(_planning)
