"""One step of a DMControl env, with all that follows from its specs worked out beforehand."""

from __future__ import annotations

import weakref
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torchrl.data import tensor_specs
from torchrl.envs.libs import dm_control as stock

from torchrl_devicefix.devices.backends import CPU
from torchrl_devicefix.devices.packing import upload_packed
from torchrl_devicefix.envs.dm_control.building import structures
from torchrl_devicefix.envs.dm_control.building.specs import converted_action_spec
from torchrl_devicefix.envs.dm_control.fast import frame_skip
from torchrl_devicefix.envs.dm_control.fast.suite_step import LAST, SuiteStep
from torchrl_devicefix.envs.dm_control.tasks.review import is_suite_task
from torchrl_devicefix.envs.stepping.flags import note_uploaded_flags
from torchrl_devicefix.envs.stepping.output_pool import OutputPool
from torchrl_devicefix.envs.stepping.transitions import NO_BATCH, assembled
from torchrl_devicefix.simulation.libraries import SET_UP
from torchrl_devicefix.simulation.watch import stepping
from torchrl_devicefix.swap import Fix, StandIn

FIX = Fix(
    "dm_control.fast_step",
    "A step costs several times the simulator's, and skipped frames are rendered.",
    remedy="Steps and rollouts skip the generic checks, render once and upload once, with the same results.",
    source="envs.dm_control.fast.rollout",
    after="torchrl.envs.libs.dm_control",
)
FLAGS = ("truncated", "done", "terminated")  # in upstream's order

READERS = (
    *("_output_transform", "read_action", "read_done", "read_obs", "_read_obs_eager"),
    *("read_reward", "_read_reward_eager"),
)

_ARRAY_SPECS = (
    *(tensor_specs.BoundedContinuous, tensor_specs.BoundedDiscrete),
    *(tensor_specs.UnboundedContinuous, tensor_specs.UnboundedDiscrete),
)
# numpy converts to these exactly as torch does.
NUMPY_DTYPES = {
    getattr(torch, name): np.dtype(name)
    for name in ("float64", "float32", "int64", "int32", "int16", "int8", "uint8", "bool")
}


class Stepper:
    """Holds no reference to its env, which is the key under which it is cached."""

    def __init__(self, env: Any) -> None:
        self.device: torch.device | None = env.device
        self.on_host = self.device in (None, CPU)
        self.observations = {key: _layout(spec) for key, spec in env.observation_spec.items()}
        self.reward_shape, self.reward_dtype = _layout(env.reward_spec)
        self.action_key = env.action_key
        native = converted_action_spec(env)
        self.action_is_array = type(env.full_action_spec[self.action_key]) in _ARRAY_SPECS and (
            native is None or (not structures.is_nest(native) and bool(native.shape))
        )
        self.action_dtype = native.dtype if native is not None and self.action_is_array else None
        self.is_suite_task = self.action_is_array and is_suite_task(env._env)
        self._suite_step = SuiteStep(env._env) if self.is_suite_task else None
        natives = env.__dict__.get("_native_specs", {}).get("observation") if self.is_suite_task else None
        self.has_native_shapes = natives is not None and {key: spec.shape or (1,) for key, spec in natives.items()} == {
            key: shape for key, (shape, _) in self.observations.items()
        }
        self.layout = {key: _layout(spec) for key, spec in env.full_done_spec.items()}
        self.layout |= {**self.observations, "reward": (self.reward_shape, self.reward_dtype)}
        self.pixel_wrappers = frame_skip.pixel_wrappers(env._env)
        self.step_mdp = env._step_mdp
        self._pool: OutputPool | None = None

    def simulate(self, env: Any, action: Any) -> tuple[Any, Any]:
        """Return the last frame's time step, and the sum of the rewards."""
        if env.__dict__.get(SET_UP) is None and not hasattr(type(env), "_simulation"):  # its fix is off
            return self._simulate(env, action)
        return stepping(env, self._simulate, env, action)

    def _simulate(self, env: Any, action: Any) -> tuple[Any, Any]:
        if self.action_dtype is not None:
            action = action.astype(self.action_dtype)
        frames = env.wrapper_frame_skip
        if (suite_step := self._suite_step) is not None and not env._env._reset_next_step:
            if not suite_step.is_current():
                suite_step = self._suite_step = SuiteStep(env._env)
            if (objection := suite_step.objection()) is None:
                return suite_step.run(action, frames)
            _FORMULAS.decline(objection)
        if frames == 1:
            time_step = env._env.step(action)
            reward = time_step.reward
            return time_step, 0 if reward is None else 0 + reward  # upstream's sum turns -0.0 into 0.0
        if not self.pixel_wrappers:
            return _repeat(env._env, action, frames)
        with frame_skip.rendering_last_of(frames, self.pixel_wrappers):
            return _repeat(env._env, action, frames)

    def read(self, time_step: Any, reward: Any) -> dict[str, np.ndarray]:
        """Copy the observations and the reward into the shapes and dtypes of their specs."""
        observation, arrays = time_step.observation, {}
        if not isinstance(observation, dict) or "state" in observation:
            observation = structures.as_dicts(structures.observation_entries(observation), np.asarray)
        for key, value in observation.items():
            shape, dtype = self.observations[key]
            array = np.array(value, dtype, order="C")
            arrays[key] = array if array.shape == shape else _reshaped(array, shape)
        arrays["reward"] = rewards = np.empty(self.reward_shape, self.reward_dtype)
        rewards[...] = reward
        return arrays

    def step(self, env: Any, action: torch.Tensor) -> tuple[TensorDict, bool]:
        """Return what upstream's ``_step`` does, and the done flag on the host."""
        if self.is_suite_task and self.on_host and action.is_cpu:
            native = np.array(action.tolist())  # the task only copies it into float64, and this way is the cheapest
        else:
            native = action.numpy(force=True) if self.action_is_array else env.read_action(action)
        time_step, reward = self.simulate(env, native)
        if time_step.step_type != LAST and self._pool is not None:
            outputs = self._pool.filled(time_step.observation, reward)
            if outputs is not None:
                return outputs, False
        arrays, raised = self.read(time_step, reward), raised_flags(time_step)
        for flag in FLAGS:
            arrays[flag] = np.array([flag in raised])
        tensors = self.tensors(arrays)
        if not self.on_host:
            note_uploaded_flags(env, [(tensors[flag], flag in raised) for flag in FLAGS])
        elif self.is_suite_task and self._pool is None and OutputPool.suit(arrays, time_step.observation):
            self._pool = OutputPool(arrays, time_step.observation, self.device)
        return assembled(tensors, self.device), bool(raised)

    def tensors(self, arrays: dict[str, np.ndarray]) -> dict[str, torch.Tensor]:
        tensors = {key: torch.from_numpy(array) for key, array in arrays.items()}
        if self.on_host or self.device is None:
            return tensors
        return dict(zip(tensors, upload_packed(list(tensors.values()), self.device), strict=True))


# Off the instances, so that their pickles need no plugin. The first item is the env's own cached _StepMDP.
_steppers: weakref.WeakKeyDictionary[Any, tuple[Any, Any, Stepper | None]] = weakref.WeakKeyDictionary()
_FORMULAS = StandIn(FIX, stock.DMControlWrapper)  # it only notes reasons: tasks/review.py watches dm_control


def raised_flags(time_step: Any) -> tuple[str, ...]:
    if time_step.step_type != LAST:
        return ()
    return ("done", "truncated" if np.isclose(time_step.discount, 1) else "terminated")


def has_step_options(env: Any) -> str | None:
    state = env.__dict__
    if state["_info_dict_reader"] or not state["_convert_actions_to_numpy"]:
        return "the env has an info reader, or passes actions as tensors"
    return "torchrl is checking every value against its spec" if tensor_specs._CHECK_SPEC_ENCODE else None


def stepper_for(env: Any, bypassed: StandIn) -> Stepper | None:
    """The env's stepper, or ``None`` if a subclass, an option or a spec needs upstream's code."""
    if not bypassed.holds(env):
        return None
    state = env.__dict__
    # torchrl empties _cache whenever a spec or the device changes, and fills it only while the specs are locked.
    known = _steppers.get(env)
    if known is not None and known[0] is state["_cache"].get("_step_mdp") and known[1] == id(state["_env"]):
        return known[2]
    if not env.is_spec_locked:
        bypassed.decline("the env's specs are not locked")
        return None
    plain = _has_plain_specs(env) or bypassed.decline("the env's specs are batched, nested or not of plain arrays")
    stepper = Stepper(env) if plain else None
    _steppers[env] = (env._step_mdp, id(env._env), stepper)
    return stepper


def _has_plain_specs(env: Any) -> bool:
    outputs = [*env.observation_spec.values(), *env.full_reward_spec.values()]
    flags = dict(env.full_done_spec.items())
    return (
        env.batch_size == NO_BATCH
        and env.reward_keys == ["reward"]
        and not structures.is_nest(env.__dict__.get("_native_specs", {}).get("reward"))
        and len(env.action_keys) == 1
        and isinstance(env.action_key, str)
        and env.full_state_spec.is_empty()
        and flags.keys() == set(FLAGS)
        and all(spec.shape == (1,) and spec.dtype is torch.bool for spec in flags.values())
        and all(type(spec) in _ARRAY_SPECS and spec.dtype in NUMPY_DTYPES for spec in outputs)
        and all(spec.device == (env.device or CPU) and -1 not in spec.shape for spec in outputs)
    )


def _layout(spec: Any) -> tuple[tuple[int, ...], np.dtype[Any]]:
    return tuple(spec.shape), NUMPY_DTYPES[spec.dtype]


def _repeat(simulator: Any, action: Any, frames: int) -> tuple[Any, Any]:
    reward = 0
    for _ in range(frames):
        time_step = simulator.step(action)
        if time_step.reward is not None:
            reward = reward + time_step.reward
        if time_step.step_type == LAST:
            break
    return time_step, reward


def _reshaped(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    try:
        return array.reshape(shape)
    except ValueError as error:
        raise RuntimeError(
            f"Shape mismatch: an observation has the shape {array.shape}, and its spec {shape}."
        ) from error
