"""Saving and restoring a Gymnasium env. It stays out of ``state_dict``, which users copy from one env to many."""

from __future__ import annotations

import contextlib
from numbers import Integral
from typing import Any

from torchrl.envs.libs import gym as stock

from torchrl_devicefix.envs.gym.simulation import GymSimulation
from torchrl_devicefix.simulation import saved_states
from torchrl_devicefix.simulation.libraries import SET_UP
from torchrl_devicefix.simulation.watch import Event, has_stepped, resetting, stepping, watching
from torchrl_devicefix.state.seeds import note_seed
from torchrl_devicefix.swap import Fix, Upstream, adds, fix, shared
from torchrl_devicefix.workers.gym_layers import seed_of

FIX = Fix(
    "gym.simulation_state",
    "A Gymnasium env cannot be saved, so a resumed run replays episodes and loses its wrappers' statistics.",
    remedy="`get_simulation_state()` and `set_simulation_state()` save and restore it, also mid-episode.",
    after="torchrl.envs.libs.gym",
)


@shared(**saved_states.methods(FIX))
class _SimulationState(stock.GymWrapper):
    @adds(FIX)
    def _simulation(self) -> GymSimulation:
        return GymSimulation(self, self._env)

    @fix(FIX)
    def _make_specs(self, upstream: Upstream, env: Any, *args: Any, **kwargs: Any) -> None:
        upstream(env, *args, **kwargs)
        self.__dict__.pop(SET_UP, None)
        with contextlib.suppress(Exception):  # subclasses wrap things that are not Gymnasium's
            note_seed(self, seed_of(env))

    @fix(FIX)
    def _reset(self, upstream: Upstream, *args: Any, **kwargs: Any) -> Any:
        observations = resetting(self, upstream, *args, **kwargs)
        # Later on, a script that seeds each episode is still in the same run.
        if isinstance(kwargs.get("seed"), Integral) and not has_stepped(self):
            note_seed(self, kwargs["seed"])
        return observations

    @fix(FIX)
    def set_info_dict_reader(self, upstream: Upstream, *args: Any, **kwargs: Any) -> Any:
        with watching([self._simulation()], Event.TRIAL):  # it takes a step, and torchrl calls it for each vector env
            return upstream(*args, **kwargs)

    @fix(FIX)
    def _step(self, upstream: Upstream, tensordict: Any) -> Any:
        return stepping(self, upstream, tensordict)
