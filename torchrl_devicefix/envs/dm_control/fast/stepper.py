"""One step of a DMControl env, with all that follows from its specs worked out beforehand."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torchrl.data import tensor_specs
from torchrl.envs.libs import dm_control as stock

from torchrl_devicefix.envs.dm_control.building import structures
from torchrl_devicefix.envs.dm_control.building.specs import converted_action_spec
from torchrl_devicefix.envs.dm_control.fast import frame_skip
from torchrl_devicefix.envs.dm_control.fast.suite_step import LAST, SuiteStep
from torchrl_devicefix.envs.dm_control.tasks.review import is_suite_task
from torchrl_devicefix.envs.stepping.output_pool import OutputPool
from torchrl_devicefix.envs.stepping.stepper import ARRAY_SPECS, DirectStepper, Step
from torchrl_devicefix.envs.stepping.transitions import FLAGS
from torchrl_devicefix.swap import Fix, StandIn

FIX = Fix(
    "dm_control.fast_step",
    "A step costs several times the simulator's, and skipped frames are rendered.",
    remedy="Steps and rollouts skip the generic checks, render once and upload once, with the same results.",
    source="envs.dm_control.fast.rollout",
    after="torchrl.envs.libs.dm_control",
)
READERS = (
    *("_output_transform", "read_action", "read_done", "read_obs", "_read_obs_eager"),
    *("read_reward", "_read_reward_eager"),
)
_FORMULAS = StandIn(FIX, stock.DMControlWrapper)  # it only notes reasons: tasks/review.py watches dm_control


class Stepper(DirectStepper):
    def __init__(self, env: Any) -> None:
        super().__init__(env)
        natives = env.__dict__.get("_native_specs", {})
        if self.layout is None or structures.is_nest(natives.get("reward")) or not env.full_state_spec.is_empty():
            self.objection = "the env's specs are batched, nested or not of plain arrays"
            return
        self._observations = {key: self.layout[key] for key in env.observation_spec.keys()}  # noqa: SIM118
        self._reward = self.layout["reward"]
        native = converted_action_spec(env)
        self.action_is_array = type(env.full_action_spec[self.action_key]) in ARRAY_SPECS and (
            native is None or (not structures.is_nest(native) and bool(native.shape))
        )
        self._action_dtype = native.dtype if native is not None and self.action_is_array else None
        self._is_suite_task = self.action_is_array and is_suite_task(env._env)
        self._suite_step = SuiteStep(env._env) if self._is_suite_task else None
        shapes = {key: shape for key, (shape, _) in self._observations.items()}
        self._has_native_shapes = self._is_suite_task and shapes == {
            key: spec.shape or (1,) for key, spec in natives.get("observation", {}).items()
        }
        self._pixel_wrappers = frame_skip.pixel_wrappers(env._env)
        self._pool: OutputPool | None = None

    def simulate(self, env: Any, action: Any) -> tuple[Any, Any]:
        """Return the last frame's time step, and the sum of the rewards."""
        if self._action_dtype is not None:
            action = action.astype(self._action_dtype)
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
        if not self._pixel_wrappers:
            return _repeat(env._env, action, frames)
        with frame_skip.rendering_last_of(frames, self._pixel_wrappers):
            return _repeat(env._env, action, frames)

    def read(self, time_step: Any, reward: Any) -> dict[str, np.ndarray]:
        """Copy the observations and the reward into the shapes and dtypes of their specs."""
        observation, arrays = time_step.observation, {}
        if not isinstance(observation, dict) or "state" in observation:
            observation = structures.as_dicts(structures.observation_entries(observation), np.asarray)
        for key, value in observation.items():
            shape, dtype = self._observations[key]
            array = np.array(value, dtype, order="C")
            arrays[key] = array if array.shape == shape else _reshaped(array, shape)
        arrays["reward"] = rewards = np.empty(*self._reward)
        rewards[...] = reward
        return arrays

    def act(self, env: Any, action: torch.Tensor) -> Step:
        if self._is_suite_task and action.is_cpu:
            native = np.array(action.tolist())  # the task only copies it into float64, and this way is the cheapest
        else:
            native = action.numpy(force=True) if self.action_is_array else env.read_action(action)
        time_step, reward = self.simulate(env, native)
        if time_step.step_type != LAST and self._pool is not None:
            outputs = self._pool.filled(time_step.observation, reward)
            if outputs is not None:
                return outputs, True
        arrays, raised = self.read(time_step, reward), raised_flags(time_step)
        for flag in FLAGS:
            arrays[flag] = np.array([flag in raised])
        may_pool = self.on_host and self._is_suite_task and self._pool is None
        if may_pool and OutputPool.suit(arrays, time_step.observation):
            self._pool = OutputPool(arrays, time_step.observation, self.device)
        return self.delivered(env, {key: torch.from_numpy(array) for key, array in arrays.items()}, raised), not raised

    def act_into(self, env: Any, action: np.ndarray, rows: dict[str, np.ndarray], index: int) -> None:
        frame, reward = self.simulate(
            env, action if self.action_is_array else env.read_action(torch.from_numpy(action))
        )
        rows["reward"][index] = reward
        for key, value in (frame.observation if self._has_native_shapes else self.read(frame, reward)).items():
            rows[key][index] = value
        for flag in raised_flags(frame):
            rows[flag][index] = True


def raised_flags(time_step: Any) -> tuple[str, ...]:
    if time_step.step_type != LAST:
        return ()
    return ("done", "truncated" if np.isclose(time_step.discount, 1) else "terminated")


def has_step_options(env: Any) -> str | None:
    state = env.__dict__
    if state["_info_dict_reader"] or not state["_convert_actions_to_numpy"]:
        return "the env has an info reader, or passes actions as tensors"
    return "torchrl is checking every value against its spec" if tensor_specs._CHECK_SPEC_ENCODE else None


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
