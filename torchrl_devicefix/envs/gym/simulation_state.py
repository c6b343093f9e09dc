"""Saving and restoring a Gymnasium env. It stays out of ``state_dict``, which users copy from one env to many."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from numbers import Integral
from typing import Any

from torchrl.envs import EnvBase
from torchrl.envs.libs import gym as stock

from torchrl_devicefix.envs.gym.simulation import Simulation
from torchrl_devicefix.state import envelope, global_draws
from torchrl_devicefix.state.components import YES
from torchrl_devicefix.state.env_snapshot import NEEDS_RESET, unseal_simulation
from torchrl_devicefix.state.ledger import AT_REST, Ledger
from torchrl_devicefix.state.seeds import note_seed
from torchrl_devicefix.swap import Fix, Upstream, adds, fix
from torchrl_devicefix.swap.steering import calling_instances
from torchrl_devicefix.workers.gym_layers import seed_of

FIX = Fix(
    "gym.simulation_state",
    "A Gymnasium env cannot be saved, so a resumed run replays episodes and loses its wrappers' statistics.",
    remedy="`get_simulation_state()` and `set_simulation_state()` save and restore it, also mid-episode.",
    after="torchrl.envs.libs.gym",
)
# Plain values on the instance.
_CALLS_TO_WATCH = "_calls_to_watch"  # for draws from a global stream
_FAILURE = "_simulation_failure"
_WATCHED_CALLS = 100


class _SimulationState(stock.GymWrapper):
    _undoes_failed_simulation_loads = adds(FIX)(YES)

    @fix(FIX)
    def _make_specs(self, upstream: Upstream, env: Any, *args: Any, **kwargs: Any) -> None:
        upstream(env, *args, **kwargs)
        Ledger.drop(self)
        self.__dict__.update({_CALLS_TO_WATCH: _WATCHED_CALLS, _FAILURE: None})
        with contextlib.suppress(Exception):  # subclasses wrap things that are not Gymnasium's
            note_seed(self, seed_of(env))

    @fix(FIX)
    def _reset(self, upstream: Upstream, *args: Any, **kwargs: Any) -> Any:
        _note(self, "before_reset")
        observations = _watched(self, upstream, *args, **kwargs)
        _note(self, "after_reset")
        # Later on, a script that seeds each episode is still in the same run.
        if (
            isinstance(kwargs.get("seed"), Integral)
            and Ledger.is_unstepped(self)
            and not any(True for _ in calling_instances(EnvBase, "set_seed"))
        ):
            note_seed(self, kwargs["seed"])
        return observations

    @fix(FIX)
    def _step(self, upstream: Upstream, tensordict: Any) -> Any:
        own = self.__dict__
        if own.get(AT_REST):
            _note(self, "note_step")
        return _watched(self, upstream, tensordict) if own.get(_CALLS_TO_WATCH) else upstream(tensordict)

    @fix(FIX)
    def auto_register_info_dict(self, upstream: Upstream, *args: Any, **kwargs: Any) -> Any:
        result = upstream(*args, **kwargs)  # it takes a few steps, and torchrl calls it for each vector env
        _note(self, "after_trial")
        return result

    @adds(FIX)
    def get_simulation_state(self) -> dict[str, Any]:
        """Save the physics, the random streams, and what the run has changed in the env and its wrappers.

        Returns:
            A dict of plain values, which ``torch.load(weights_only=True)`` accepts. Its ``"needs_reset"`` is true if
            the physics cannot be saved, as Box2D's, and ``"reason"`` then says why. Such a state holds the random
            streams and the wrappers' statistics.

        Raises:
            NotImplementedError: Nothing can be saved, as of a vector env whose workers have ended.
        """
        try:
            if failure := vars(self).get(_FAILURE):
                raise RuntimeError(failure)
            record = Simulation(self._env, self).capture()
            return envelope.seal(record) | {
                NEEDS_RESET: record["obstacle"] is not None,
                "reason": record["obstacle"] or "",
            }
        except Exception as error:
            raise NotImplementedError(f"The simulation cannot be saved: {error}") from error

    @adds(FIX)
    def set_simulation_state(self, state: Mapping[str, Any]) -> None:
        """Go on from where ``get_simulation_state`` was called, on this env or on another that is built like it.

        Call ``reset`` next if the state's ``"needs_reset"`` is true.

        Raises:
            ValueError: The state is damaged, or of another env or format. The env is then as it was.
        """
        saved = _unsealed(state)
        simulation = Simulation(self._env, self)
        try:
            simulation.check_same_kind(saved)
            simulation.restore(saved, with_episode=saved["obstacle"] is None)
        except ValueError as error:
            raise ValueError(f"The simulation state does not fit this env: {error}.") from error

    @adds(FIX)
    def _set_simulation_statistics(self, state: Mapping[str, Any], with_streams: bool) -> None:
        Simulation(self._env, self).restore(_unsealed(state), with_episode=False, with_streams=with_streams)


def _note(env: Any, event: str) -> None:
    """A run that never saves must not fail here. A save will."""
    if not vars(env).get(_FAILURE):
        try:
            Simulation(env._env, env).note(event)
        except Exception as error:
            vars(env).update({_FAILURE: repr(error), AT_REST: False})


def _watched(env: Any, call: Upstream, /, *args: Any, **kwargs: Any) -> Any:
    if not vars(env).get(_CALLS_TO_WATCH):
        return call(*args, **kwargs)
    vars(env)[_CALLS_TO_WATCH] -= 1
    with global_draws.watching(env):
        return call(*args, **kwargs)


def _unsealed(state: Any) -> dict[str, Any]:
    saved = unseal_simulation(state)
    if "layers" not in saved:
        raise ValueError("The simulation state does not fit this env: it is not of a Gymnasium env.")
    return saved
