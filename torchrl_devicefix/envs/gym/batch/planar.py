"""The runners in a plane, and the swimmer."""

from __future__ import annotations

from typing import Any

import numpy as np

from torchrl_devicefix.envs.gym.batch.formulas import (
    Formulas,
    Info,
    Score,
    between,
    bonus_v4,
    falls,
    joined,
    length,
    sum_of_squares,
)


class _Runner(Formulas):
    def before(self) -> np.ndarray:
        return self.qpos[:, 0].copy()

    def progress(self, before: np.ndarray, action: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The speed, its reward, and the cost of the action."""
        env, speed = self.env, self.speed(self.qpos[:, 0], before)
        return speed, env._forward_reward_weight * speed, env._ctrl_cost_weight * sum_of_squares(action)


class HalfCheetahV4(_Runner):
    def observe(self) -> np.ndarray:
        return joined(self.pose(1), self.qvel)

    def score(self, before: Any, action: np.ndarray, first: int) -> Score:
        speed, forward, cost = self.progress(before, action)
        info = {"x_position": self.qpos[:, 0].copy(), "x_velocity": speed, "reward_run": forward, "reward_ctrl": -cost}
        return Score(forward - cost, info)


class HalfCheetahV5(HalfCheetahV4):
    def whereabouts(self) -> Info:
        return {"x_position": self.qpos[:, 0].copy()}

    def score(self, before: Any, action: np.ndarray, first: int) -> Score:
        speed, forward, cost = self.progress(before, action)
        return Score(forward - cost, {"x_velocity": speed, "reward_forward": forward, "reward_ctrl": -cost})


class Walker2dV4(_Runner):
    def observe(self) -> np.ndarray:
        return joined(self.pose(1), self.qvel.clip(-10, 10))

    def is_healthy(self) -> np.ndarray:
        env = self.env
        return between(self.qpos[:, 1], env._healthy_z_range) & between(self.qpos[:, 2], env._healthy_angle_range)

    def score(self, before: Any, action: np.ndarray, first: int) -> Score:
        (speed, forward, cost), is_healthy = self.progress(before, action), self.is_healthy()
        info = {"x_position": self.qpos[:, 0].copy(), "x_velocity": speed}
        return Score(forward + bonus_v4(self.env, is_healthy) - cost, info, falls(self.env, is_healthy))


class Walker2dV5(Walker2dV4):
    def whereabouts(self) -> Info:
        return {"x_position": self.qpos[:, 0].copy(), "z_distance_from_origin": self.qpos[:, 1] - self.env.init_qpos[1]}

    def score(self, before: Any, action: np.ndarray, first: int) -> Score:
        (speed, forward, cost), is_healthy = self.progress(before, action), self.is_healthy()
        bonus = is_healthy * self.env._healthy_reward
        info = {"x_velocity": speed, "reward_forward": forward, "reward_ctrl": -cost, "reward_survive": bonus}
        return Score(forward + bonus - cost, info, falls(self.env, is_healthy))


class HopperV4(Walker2dV4):
    def is_healthy(self) -> np.ndarray:
        state = joined(self.qpos[:, 2:], self.qvel)
        return super().is_healthy() & between(state, self.env._healthy_state_range).all(1)


class HopperV5(HopperV4, Walker2dV5):
    pass


class SwimmerV5(Formulas):
    def before(self) -> np.ndarray:
        return self.qpos[:, :2].copy()

    def observe(self) -> np.ndarray:
        return joined(self.pose(2), self.qvel)

    def whereabouts(self) -> Info:
        x, y = self.qpos[:, :2].T.copy()
        return {"x_position": x, "y_position": y, "distance_from_origin": length(self.qpos[:, :2])}

    def score(self, before: Any, action: np.ndarray, first: int) -> Score:
        x_speed, y_speed = (self.speed(self.qpos[:, axis], before[:, axis]) for axis in (0, 1))
        forward, cost = self.env._forward_reward_weight * x_speed, self.env._ctrl_cost_weight * sum_of_squares(action)
        info = {"x_velocity": x_speed, "y_velocity": y_speed, "reward_forward": forward, "reward_ctrl": -cost}
        return Score(forward - cost, info)


class SwimmerV4(SwimmerV5):
    def whereabouts(self) -> Info:
        return {}

    def score(self, before: Any, action: np.ndarray, first: int) -> Score:
        reward, later, _ = super().score(before, action, first)
        forward = later.pop("reward_forward")
        rewards = {"reward_fwd": forward, "reward_ctrl": later.pop("reward_ctrl")}
        return Score(reward, {**rewards, **super().whereabouts(), **later, "forward_reward": forward.copy()})
