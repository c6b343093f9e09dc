"""Saving and restoring a simulation. It stays out of ``state_dict``, which users copy from one env to many."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Mapping
from typing import Any

from torchrl.envs.libs import dm_control as stock

from torchrl_devicefix.envs.dm_control.layers import has_random_maze, is_composer, is_pixel_wrapper, layers, physics_of
from torchrl_devicefix.envs.dm_control.settings import ledger_of, progress_of, write_settings
from torchrl_devicefix.state import envelope, global_draws, mujoco_state, python_state
from torchrl_devicefix.state.components import YES, guard_attributes
from torchrl_devicefix.state.env_snapshot import unseal_simulation
from torchrl_devicefix.state.ledger import AT_REST, Ledger
from torchrl_devicefix.state.transaction import on_failure, transaction
from torchrl_devicefix.swap import Fix, Upstream, adds, fix

FIX = Fix(
    "dm_control.simulation_state",
    "A simulation cannot be saved, so a resumed run replays episodes.",
    remedy="`get_simulation_state()` and `set_simulation_state()` save and restore it exactly.",
    after="torchrl.envs.libs.dm_control",
)


class _SimulationState(stock.DMControlWrapper):
    _undoes_failed_simulation_loads = adds(FIX)(YES)

    @fix(FIX)
    def _build_env(self, upstream: Upstream, env: Any, *args: Any, **kwargs: Any) -> Any:
        Ledger.drop(self)
        # The pixel wrapper resets the env that it is given.
        with ledger_of(self, env).resetting() if kwargs.get("from_pixels") else contextlib.nullcontext():
            return upstream(env, *args, **kwargs)

    @fix(FIX)
    def _make_specs(self, upstream: Upstream, env: Any) -> None:
        upstream(env)
        self.__dict__["_episode_start"] = None
        self.__dict__["_task_variant"] = _variant(layers(env)[-1])

    @fix(FIX)
    def _reset(self, upstream: Upstream, *args: Any, **kwargs: Any) -> Any:
        start = _episode_start(self._env)
        with ledger_of(self).resetting():
            observations = upstream(*args, **kwargs)
        self.__dict__["_episode_start"] = start
        return observations

    @fix(FIX)
    def _step(self, upstream: Upstream, tensordict: Any) -> Any:
        if self.__dict__.get(AT_REST):
            ledger_of(self).note_step()
        return upstream(tensordict)

    @adds(FIX)
    def get_simulation_state(self) -> dict[str, Any]:
        """Save the physics, the random streams, and what the run has changed in the model and the task.

        Returns:
            A dict of plain values, which ``torch.load(weights_only=True)`` accepts.

        Raises:
            NotImplementedError: The environment keeps state outside Python and MuJoCo, as random mazes do.
        """
        if physics_of(self._env) is None and (opaque := python_state.opaque_parts(self._env)):
            raise NotImplementedError(f"The simulation cannot be saved, because {opaque[0]} is not a Python object.")
        if has_random_maze(self._env):
            raise NotImplementedError("The simulation cannot be saved, because labmaze hides its random generator.")
        try:
            return envelope.seal(_capture(self, is_a_save=True))
        except ValueError as error:
            raise NotImplementedError(f"The simulation cannot be saved, because {error}.") from error

    @adds(FIX)
    def set_simulation_state(self, state: Mapping[str, Any]) -> None:
        """Go on from where ``get_simulation_state`` was called, on this env or on another of the same task.

        Raises:
            ValueError: The state is damaged, or of another task or format. The env is then as it was.
        """
        saved = unseal_simulation(state)
        try:
            with transaction():
                _check_same_task(saved["task"], _describe(self))
                ledger_of(self).before_load()
                guard_attributes(self, "_episode_start")
                if saved["episode_start"] is not None:  # a new model leaves no way back but to build the old one again
                    on_failure(_restore, self, copy.deepcopy(_capture(self, is_a_save=False)), False)
                _restore(self, saved)
        except ValueError as error:
            raise ValueError(f"The simulation state does not fit this env: {error}.") from error


def _describe(env: Any) -> dict[str, str]:
    chain = [layer for layer in layers(env._env) if not is_pixel_wrapper(layer)]
    task = getattr(chain[-1], "task", chain[-1])
    description = {"task": type(task).__qualname__, "wrappers": f"{len(chain) - 1} wrappers"}
    if variant := env.__dict__.get("_task_variant"):
        description["variant"] = variant
    if "task_name" in env.__dict__:
        description = {"name": f"{env.env_name}-{env.task_name}", **description}
    return description


def _variant(core: Any) -> str:
    """What tells walker-walk from walker-run: the suite's tasks share classes, and differ in their settings."""
    task = getattr(core, "task", None)
    if not type(task).__module__.startswith("dm_control.suite."):
        return ""
    settings = {name: value for name, value in vars(task).items() if type(value) in (bool, int, float, str)}
    return ", ".join(f"{name[1:]}={value}" for name, value in settings.items() if name != "_visualize_reward")


def _check_same_task(saved: dict[str, str], here: dict[str, str]) -> None:
    for key, value in saved.items():
        if here.get(key, value) != value:
            raise ValueError(f"it was saved with {value}, and this env has {here[key]}")


def _episode_start(dm_env: Any) -> Any:
    """The random stream from which a composer environment is about to build an episode's model."""
    core = layers(dm_env)[-1]
    if not is_composer(core):
        return None
    stream = copy.deepcopy(core.random_state)
    if core._fixed_initial_state:
        stream.set_state(core._fixed_random_state)
    return python_state.stream_state(stream)


def _capture(env: Any, is_a_save: bool) -> dict[str, Any]:
    streams = python_state.streams(env._env)
    return {
        "task": _describe(env),
        "episode_start": env.__dict__.get("_episode_start") or _episode_start(env._env),
        "changes": progress_of(env, is_a_save),
        "streams": {path: python_state.stream_state(stream) for path, stream in streams.items()},
        "global_streams": global_draws.read(env),
        "physics": _read_physics(physics_of(env._env)),
    }


def _restore(env: Any, saved: dict[str, Any], strict: bool = True) -> None:
    if rebuilds := saved["episode_start"] is not None:  # a composer environment builds each episode's model
        core = layers(env._env)[-1]
        python_state.set_stream_state(core.random_state, saved["episode_start"])
        core._fixed_random_state = core.random_state.get_state()
        core.reset()
    physics = physics_of(env._env) if saved["physics"] is not None else None
    if physics is not None:
        mujoco_state.check_model(physics.model.ptr, saved["physics"])
        on_failure(_write_physics, physics, _read_physics(physics))
    if strict and (missing := saved["streams"].keys() - python_state.streams(env._env)):
        raise ValueError(f"this env has nothing like its {min(missing)}")
    if physics is not None:  # for the attributes that are views of it, which stay if they are equal
        mujoco_state.write_arrays(physics.model.ptr, physics.data.ptr, saved["physics"])
    write_settings(env, saved["changes"], saved["streams"], rebuilds)
    if physics is not None:
        _write_physics(physics, saved["physics"])
    global_draws.write(env, saved.get("global_streams", {}))
    env.__dict__["_episode_start"] = saved["episode_start"]
    ledger_of(env).after_load()


def _read_physics(physics: Any) -> dict[str, Any] | None:
    if physics is None:
        return None
    return {**mujoco_state.read_data(physics.model.ptr, physics.data.ptr), "dirty": getattr(physics, "_dirty", None)}


def _write_physics(physics: Any, saved: dict[str, Any]) -> None:
    mujoco_state.write_data(physics.model.ptr, physics.data.ptr, saved)
    if saved["dirty"] is not None:
        physics._dirty = saved["dirty"]
