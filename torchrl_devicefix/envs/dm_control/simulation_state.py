"""Saving and restoring a simulation. It stays out of ``state_dict``, which users copy from one env to many."""

from __future__ import annotations

import contextlib
import copy
import json
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torchrl.envs.libs import dm_control as stock

from torchrl_devicefix.envs.dm_control import physics_state, python_state
from torchrl_devicefix.envs.dm_control.layers import is_composer, is_pixel_wrapper, layers, physics_of
from torchrl_devicefix.swap import Upstream, adds, fix

FIX = "dm_control.simulation_state"
VERSION = 1


class _SimulationState(stock.DMControlWrapper):
    @fix(FIX)
    def _make_specs(self, upstream: Upstream, env: Any) -> None:
        upstream(env)
        physics = physics_of(env)
        self.__dict__["_original_assets"] = {} if physics is None else physics_state.asset_checksums(physics)
        self.__dict__["_episode_start"] = None
        self.__dict__["_task_variant"] = _variant(layers(env)[-1])

    @fix(FIX)
    def _reset(self, upstream: Upstream, *args: Any, **kwargs: Any) -> Any:
        start = _episode_start(self._env)
        observations = upstream(*args, **kwargs)
        self.__dict__["_episode_start"] = start
        return observations

    @adds(FIX)
    def get_simulation_state(self) -> dict[str, Any]:
        """Save the physics, the model, the task's state, the random streams and the step count.

        Returns:
            A dict of tensors and plain values, which ``torch.load(weights_only=True)`` accepts.

        Raises:
            NotImplementedError: The environment keeps state outside Python and MuJoCo, as random mazes do.
        """
        if physics_of(self._env) is None and (opaque := python_state.opaque_parts(self._env)):
            raise NotImplementedError(f"The simulation cannot be saved, because {opaque[0]} is not a Python object.")
        if python_state.has_random_maze(self._env):
            raise NotImplementedError("The simulation cannot be saved, because labmaze hides its random generator.")
        # One tensor, since each costs a file descriptor on its way out of a worker. zlib adds a checksum.
        packed = zlib.compress(json.dumps(_capture(self)).encode(), 1)
        return {"version": VERSION, "data": torch.from_numpy(np.frombuffer(packed, np.uint8).copy())}

    @adds(FIX)
    def set_simulation_state(self, state: Mapping[str, Any]) -> None:
        """Go on from where ``get_simulation_state`` was called, on this env or on another of the same task.

        Raises:
            ValueError: The state is damaged, or of another task or format. The env is then as it was.
        """
        saved = _unpack(state)
        try:
            _check_same_task(saved["task"], _describe(self))
            if saved["episode_start"] is None:
                _restore(self._env, saved)
            else:
                _restore_after_reset(self, saved)
        except ValueError as error:
            raise ValueError(f"The simulation state does not fit this env: {error}.") from error
        self.__dict__["_episode_start"] = saved["episode_start"]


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


def _capture(env: Any) -> dict[str, Any]:
    physics = physics_of(env._env)
    assets = env.__dict__.get("_original_assets", {})
    return {
        "task": _describe(env),
        "episode_start": env.__dict__.get("_episode_start") or _episode_start(env._env),
        "python": python_state.capture(env._env),
        "physics": None if physics is None else physics_state.capture(physics, assets),
    }


def _unpack(state: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(state, Mapping) or "version" not in state or not isinstance(state.get("data"), torch.Tensor):
        found = f"the keys {list(state)}" if isinstance(state, Mapping) else f"a {type(state).__name__}"
        raise ValueError(f"Expected a simulation state from get_simulation_state(), but got {found}.")
    if state["version"] != VERSION:
        raise ValueError(f"The simulation state has format version {state['version']}; only {VERSION} can be read.")
    try:
        return dict(json.loads(zlib.decompress(state["data"].cpu().numpy().tobytes())))
    except zlib.error as error:
        raise ValueError(f"The simulation state is truncated or damaged: {error}.") from error


def _restore(dm_env: Any, saved: dict[str, Any], strict: bool = True) -> None:
    writes = [python_state.prepare_restore(dm_env, saved["python"], strict)]
    with contextlib.nullcontext() if strict else contextlib.suppress(ValueError):
        if saved["physics"] is not None:
            writes.insert(0, physics_state.prepare_restore(physics_of(dm_env), saved["physics"]))
    for write in writes:
        write()


def _restore_after_reset(env: Any, saved: dict[str, Any]) -> None:
    """Have a composer environment build the saved episode's model again. Only then can the fit be checked."""
    before = _capture(env)
    try:
        _repeat_reset(env._env, saved)
        _restore(env._env, saved)
    except Exception:
        _repeat_reset(env._env, before)
        _restore(env._env, before, strict=False)
        raise


def _repeat_reset(dm_env: Any, saved: dict[str, Any]) -> None:
    core = layers(dm_env)[-1]
    python_state.set_stream_state(core.random_state, saved["episode_start"])
    core._fixed_random_state = core.random_state.get_state()
    core.reset()
