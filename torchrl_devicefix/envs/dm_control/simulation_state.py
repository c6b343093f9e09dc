"""Saving and restoring a DMControl env. It stays out of ``state_dict``, which users copy from one env to many."""

from __future__ import annotations

import contextlib
from typing import Any

from torchrl.envs.libs import dm_control as stock

from torchrl_devicefix.envs.dm_control.layers import has_random_maze, physics_of
from torchrl_devicefix.envs.dm_control.simulation import EPISODE_START, VARIANT, DMControlSimulation, variant_of
from torchrl_devicefix.simulation import saved_states
from torchrl_devicefix.simulation.libraries import SET_UP
from torchrl_devicefix.simulation.watch import Event, resetting, stepping, watching
from torchrl_devicefix.state import resume_warning
from torchrl_devicefix.swap import Fix, Upstream, adds, fix, shared

FIX = Fix(
    "dm_control.simulation_state",
    "A simulation cannot be saved, so a resumed run replays episodes.",
    remedy="`get_simulation_state()` and `set_simulation_state()` save and restore it exactly.",
    after="torchrl.envs.libs.dm_control",
)


def get_simulation_state(self: Any) -> dict[str, Any]:
    """Save the env's progress: its physics, its random streams, and all that its resets and steps have changed.

    Returns:
        A dict of plain values, which ``torch.load(weights_only=True)`` accepts. Its ``"needs_reset"`` is true if the
        task holds something that cannot be saved, and ``"reason"`` then says what.

    Raises:
        NotImplementedError: The simulation itself is out of reach: a random maze, or a compiled simulator.
    """
    if has_random_maze(self._env):
        raise NotImplementedError("The simulation cannot be saved, because labmaze hides its random generator.")
    state = saved_states.quietly_saved(self)
    if state["reason"] and physics_of(self._env) is None:
        raise NotImplementedError(f"The simulation cannot be saved: {state['reason']}")
    resume_warning.warn_at_save(self._simulation().watch, [state["reason"]])
    return state


@shared(**saved_states.methods(FIX) | {"get_simulation_state": adds(FIX)(get_simulation_state)})
class _SimulationState(stock.DMControlWrapper):
    @adds(FIX)
    def _simulation(self) -> DMControlSimulation:
        return DMControlSimulation(self, self._env)

    @fix(FIX)
    def _build_env(self, upstream: Upstream, env: Any, *args: Any, **kwargs: Any) -> Any:
        self.__dict__.pop(SET_UP, None)
        # The pixel wrapper resets the env that it is given.
        with (
            watching([DMControlSimulation(self, env)], Event.RESET)
            if kwargs.get("from_pixels")
            else contextlib.nullcontext()
        ):
            return upstream(env, *args, **kwargs)

    @fix(FIX)
    def _make_specs(self, upstream: Upstream, env: Any) -> None:
        upstream(env)
        self.__dict__.update({EPISODE_START: None, VARIANT: variant_of(env)})

    @fix(FIX)
    def _reset(self, upstream: Upstream, *args: Any, **kwargs: Any) -> Any:
        start = self._simulation().episode_start()
        observations = resetting(self, upstream, *args, **kwargs)
        self.__dict__[EPISODE_START] = start
        return observations

    @fix(FIX)
    def _step(self, upstream: Upstream, tensordict: Any) -> Any:
        return stepping(self, upstream, tensordict)
