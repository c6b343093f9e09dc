"""The attributes and the model of a DMControl env, as its ledger sees them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torchrl_devicefix.envs.dm_control.layers import layers, physics_of
from torchrl_devicefix.state import changes, mujoco_state, python_state
from torchrl_devicefix.state.ledger import Ledger
from torchrl_devicefix.state.run_code import RunCode
from torchrl_devicefix.state.transaction import on_failure

# Options that dm_control was given. They belong to the env that loads a state, not to the state.
_OPTIONS = (
    *("_step_limit", "_time_limit", "_n_sub_steps", "_flat_observation", "_visualize_reward"),
    *("_raise_exception_on_physics_error", "_max_reset_attempts", "_noise_std"),
)
# They may have been set before torchrl wrapped the env, by a reset or from its seed.
_ALWAYS_SAVED = ("_step_count", "_reset_next_step", "_fixed_random_state")
DRAWN_BY_LQR = ("jnt_stiffness", "dof_damping")  # when it is built


def ledger_of(env: Any, simulator: Any = None) -> Ledger:
    held = env._env if simulator is None else simulator
    return Ledger(env, lambda: _read(held), lambda: python_state.walk(held))


def progress_of(env: Any, is_a_save: bool) -> changes.Change:
    progress = ledger_of(env).progress(is_a_save)
    task, now = getattr(layers(env._env)[-1], "task", None), _read(env._env)
    for path, own in now["python"].items():
        for name in own.keys() & _ALWAYS_SAVED:
            progress = changes.with_part(progress, ("python", path, name), (changes.VALUE, own[name]))
    for name in DRAWN_BY_LQR if type(task).__module__ == "dm_control.suite.lqr" else ():
        progress = changes.with_part(progress, ("model", name), (changes.VALUE, now["model"][name]))
    if getattr(task, "visualize_reward", False):  # every step paints these anew
        progress = changes.with_part(progress, ("model", "mat_rgba"), None)
    return progress


def write_settings(env: Any, progress: changes.Change, streams: Mapping[str, Any], after_a_reset: bool) -> None:
    holders = python_state.configuration_paths(env._env)
    objects = list(python_state.walk(env._env))
    paths = {path for path, _, _ in objects}
    for path, change in changes.entries(changes.entries(progress).get("python")).items():
        if f"{path}.".startswith(holders):  # format version 1 holds them
            progress = changes.with_part(progress, ("python", path), None)
        elif path not in paths and change != changes.GONE and change[1]:
            raise ValueError(f"this env has nothing like its {path}")
    settings = ledger_of(env).settings_with(progress, RunCode(objects), all_attributes=after_a_reset)
    if (physics := physics_of(env._env)) is not None:
        written = mujoco_state.write_model(physics.model.ptr, settings)
        if physics._contexts and any(name.startswith(mujoco_state.UPLOADED) for name in written):
            physics._free_rendering_contexts()
            on_failure(physics._free_rendering_contexts)
    python_state.write(env._env, settings["python"], streams)


def _read(simulator: Any) -> dict[str, Any]:
    objects = python_state.walk(simulator)
    attributes = {path: {k: v for k, v in plain.items() if k not in _OPTIONS} for path, _, plain in objects}
    physics = physics_of(simulator)
    return {"python": attributes, **({} if physics is None else mujoco_state.read_model(physics.model.ptr))}
