"""The pendulums and the arms."""

from __future__ import annotations

from typing import Any

import numpy as np

from torchrl_devicefix.envs.gym.batch.formulas import Formulas, Score, joined, length, sum_of_squares


class InvertedPendulumV4(Formulas):
    def observe(self) -> np.ndarray:
        return joined(self.qpos, self.qvel)

    def has_fallen(self) -> np.ndarray:
        state = self.observe()
        return ~np.isfinite(state).all(1) | (np.abs(state[:, 1]) > 0.2)

    def score(self, before: Any, action: np.ndarray, first: int) -> Score:
        return Score(np.ones(len(action)), {}, self.has_fallen())


class InvertedPendulumV5(InvertedPendulumV4):
    def score(self, before: Any, action: np.ndarray, first: int) -> Score:
        bonus = (~(has_fallen := self.has_fallen())).astype(int)
        return Score(bonus.astype(np.float64), {"reward_survive": bonus}, has_fallen)


class InvertedDoublePendulumV4(Formulas):
    constraints = slice(None)

    def observe(self) -> np.ndarray:
        angles, forces = self.qpos[:, 1:].copy(), self.pool.field("qfrc_constraint")[:, self.constraints]
        return joined(self.qpos[:, :1], np.sin(angles), np.cos(angles), self.qvel.clip(-10, 10), forces.clip(-10, 10))

    def penalties(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For the tip's distance and for the speed, and whether the tip has fallen."""
        x, _, height = self.pool.field("site_xpos")[:, 0].T
        distance = 0.01 * _power(x) + _power(height - 2)
        return distance, 1e-3 * _power(self.qvel[:, 1]) + 5e-3 * _power(self.qvel[:, 2]), height <= 1

    def score(self, before: Any, action: np.ndarray, first: int) -> Score:
        distance, speed, has_fallen = self.penalties()
        return Score(10 - distance - speed, {}, has_fallen)


class InvertedDoublePendulumV5(InvertedDoublePendulumV4):
    constraints = slice(1)

    def score(self, before: Any, action: np.ndarray, first: int) -> Score:
        distance, speed, has_fallen = self.penalties()
        bonus = self.env._healthy_reward * (~has_fallen).astype(int)
        info = {"reward_survive": bonus, "distance_penalty": -distance, "velocity_penalty": -speed}
        return Score(bonus - distance - speed, info, has_fallen)


class ReacherV4(Formulas):
    axes = 3

    def gap(self) -> np.ndarray:
        return self.body("fingertip") - self.body("target")

    def before(self) -> Any:
        return self.gap()

    def observe(self) -> np.ndarray:
        angles = self.qpos[:, :2].copy()
        return joined(np.cos(angles), np.sin(angles), self.qpos[:, 2:], self.qvel[:, :2], self.gap()[:, : self.axes])

    def score(self, before: Any, action: np.ndarray, first: int) -> Score:
        distance, effort = -length(before), -sum_of_squares(action)
        return Score(distance + effort, {"reward_dist": distance, "reward_ctrl": effort})


class ReacherV5(ReacherV4):
    axes = 2

    def before(self) -> Any:
        return None

    def score(self, before: Any, action: np.ndarray, first: int) -> Score:
        distance = -length(self.gap()) * self.env._reward_dist_weight
        effort = -sum_of_squares(action) * self.env._reward_control_weight
        return Score(distance + effort, {"reward_dist": distance, "reward_ctrl": effort})


class PusherV5(Formulas):
    def observe(self) -> np.ndarray:
        return joined(self.qpos[:, :7], self.qvel[:, :7], *map(self.body, ("tips_arm", "object", "goal")))

    def score(self, before: Any, action: np.ndarray, first: int) -> Score:
        env, (hand, puck, goal) = self.env, map(self.body, ("tips_arm", "object", "goal"))
        near, distance = -length(puck - hand) * env._reward_near_weight, -length(puck - goal) * env._reward_dist_weight
        effort = -sum_of_squares(action) * env._reward_control_weight
        return Score(distance + effort + near, {"reward_dist": distance, "reward_ctrl": effort, "reward_near": near})


def _power(values: np.ndarray) -> np.ndarray:
    """NumPy squares a number by ``pow``, and an array by a product, which may round differently."""
    return np.array([value**2 for value in values])
