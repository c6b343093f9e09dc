"""Saving and restoring any env: a user's own ``EnvBase``, and those of torchrl's whose libraries were reviewed."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch.compiler import is_compiling
from torchrl.envs import EnvBase, SerialEnv, TransformedEnv
from torchrl.envs.batched_envs import BatchedEnvBase

from torchrl_devicefix.simulation import saved_states
from torchrl_devicefix.simulation.digests import shared_between_envs
from torchrl_devicefix.simulation.kinds import Kind
from torchrl_devicefix.simulation.libraries import SET_UP
from torchrl_devicefix.simulation.set_up import Root
from torchrl_devicefix.simulation.simulation import SELF, Simulation
from torchrl_devicefix.simulation.watch import Event, has_stepped, resetting, stepping, watching
from torchrl_devicefix.state.env_snapshot import has_own_simulation_methods
from torchrl_devicefix.swap import Fix, Upstream, fix_function
from torchrl_devicefix.swap.overrides import add_function
from torchrl_devicefix.workers.nesting import innermost_here

FIX = Fix(
    "envs.simulation_state",
    "An env of your own, PendulumEnv, PettingZoo and VMAS cannot be saved, so a resumed run replays episodes.",
    remedy="`get_simulation_state()` and `set_simulation_state()` save and restore them, also mid-episode.",
)
_HOLDERS = (TransformedEnv, BatchedEnvBase)
_BATCH_HAS_STEPPED = "_has_stepped"


class _AnySimulation(Simulation):
    library = "torchrl"

    def roots(self) -> dict[str, Root]:
        if has_own_simulation_methods(self.keeper):
            raise NotImplementedError("its class declares its state")
        return {SELF: Root(self.keeper, kind=Kind.OBJECT)}

    def describe_layers(self) -> dict[str, str]:
        return {SELF: f"{type(self.keeper).__name__} of batch size {list(self.keeper.batch_size)}"}


def get_simulation_state(self: Any) -> Any:
    if isinstance(self, _HOLDERS):  # they pass unknown attributes on to what they hold
        return (
            self.__getattr__("get_simulation_state")()
            if isinstance(self, BatchedEnvBase)
            else self.base_env.get_simulation_state()
        )
    return saved_states.get_simulation_state(self)


def set_simulation_state(self: Any, state: Mapping[str, Any]) -> Any:
    if isinstance(self, _HOLDERS):
        return (
            self.__getattr__("set_simulation_state")(state)
            if isinstance(self, BatchedEnvBase)
            else self.base_env.set_simulation_state(state)
        )
    return saved_states.set_simulation_state(self, state)


get_simulation_state.__doc__ = saved_states.get_simulation_state.__doc__
set_simulation_state.__doc__ = saved_states.set_simulation_state.__doc__
_ADDED: dict[str, Any] = {
    **saved_states.METHODS,
    "get_simulation_state": get_simulation_state,
    "set_simulation_state": set_simulation_state,
    "_simulation": lambda env: _AnySimulation(env),
}
for _name, _method in _ADDED.items():
    add_function(FIX, _name, EnvBase, _method)


def _is_watched(env: Any) -> bool:
    return not is_compiling() and (SET_UP in env.__dict__ or not isinstance(env, _HOLDERS))


@fix_function(FIX, "step", EnvBase)
def _step(env: Any, upstream: Upstream, tensordict: Any) -> Any:
    return stepping(env, upstream, tensordict) if _is_watched(env) else upstream(tensordict)


@fix_function(FIX, "reset", EnvBase)
def _reset(env: Any, upstream: Upstream, *args: Any, **kwargs: Any) -> Any:
    return resetting(env, upstream, *args, **kwargs) if _is_watched(env) else upstream(*args, **kwargs)


@fix_function(FIX, "set_seed", EnvBase)
def _set_seed(env: Any, upstream: Upstream, *args: Any, **kwargs: Any) -> Any:
    with watching([env._simulation()] if _is_watched(env) and not has_stepped(env) else [], Event.SEEDING):
        return upstream(*args, **kwargs)


@fix_function(FIX, "step_and_maybe_reset", EnvBase)
def _step_and_maybe_reset(env: Any, upstream: Upstream, tensordict: Any) -> Any:
    if not is_compiling() and "_compiled_step_and_maybe_reset" in env.__dict__:  # no call within it is seen
        _note_step(env)
    return upstream(tensordict)


@fix_function(FIX, "_step", TransformedEnv)
def _step_under_transforms(env: Any, upstream: Upstream, tensordict: Any) -> Any:
    return stepping(base, upstream, tensordict) if _is_watched(base := env.base_env) else upstream(tensordict)


@fix_function(FIX, "_reset", TransformedEnv)
def _reset_under_transforms(env: Any, upstream: Upstream, *args: Any, **kwargs: Any) -> Any:
    return (
        resetting(base, upstream, *args, **kwargs) if _is_watched(base := env.base_env) else upstream(*args, **kwargs)
    )


# The envs of a SerialEnv are watched together, so that a data set which they share is read once.
@fix_function(FIX, "set_seed", SerialEnv)
def _seed_each(env: Any, upstream: Upstream, *args: Any, **kwargs: Any) -> Any:
    with watching(_unstepped_within(env), Event.SEEDING_A_BATCH):
        return upstream(*args, **kwargs)


@fix_function(FIX, "_reset", SerialEnv)
def _reset_each(env: Any, upstream: Upstream, *args: Any, **kwargs: Any) -> Any:
    if is_compiling() or _BATCH_HAS_STEPPED in env.__dict__:
        return upstream(*args, **kwargs)
    with watching(_unstepped_within(env), Event.RESET):
        return upstream(*args, **kwargs)


@fix_function(FIX, "_step", SerialEnv)
def _step_each(env: Any, upstream: Upstream, tensordict: Any) -> Any:
    if not is_compiling() and _BATCH_HAS_STEPPED not in env.__dict__:
        _note_step(env)
        if not _unstepped_within(env):
            env.__dict__[_BATCH_HAS_STEPPED] = True
    return upstream(tensordict)


def _unstepped_within(env: Any) -> list[Simulation]:
    return [own._simulation() for own in innermost_here(env) if not has_stepped(own)]


def _note_step(env: Any) -> None:
    with shared_between_envs():
        for simulation in _unstepped_within(env):
            simulation.note_step()
