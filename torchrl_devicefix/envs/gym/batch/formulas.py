"""The observations, rewards and info entries of Gymnasium's MuJoCo envs, for all simulations at once.

Each operation has the dtype of Gymnasium's and rounds as it does. ``env`` is an env whose settings all have.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from torchrl_devicefix.envs.gym.batch.pool import GymPool

Info = dict[str, np.ndarray]


class Score(NamedTuple):
    reward: np.ndarray
    info: Info
    terminated: np.ndarray | None = None


class Formulas:
    """A subclass is named after the class and the version that it stands in for.

    Attributes:
        reads_forces: Whether it reads ``cfrc_ext``.
    """

    reads_forces = False

    def __init__(self, pool: GymPool, env: Any) -> None:
        self.pool, self.env = pool, env
        self.qpos, self.qvel = pool.field("qpos"), pool.field("qvel")
        self.dt = pool.model_rows("opt.timestep")

    def before(self) -> Any:
        """What ``score`` needs from before the step."""

    def observe(self) -> np.ndarray:
        raise NotImplementedError

    def whereabouts(self) -> Info:
        """The info of a reset. That of a step begins with it."""
        return {}

    def score(self, before: Any, action: np.ndarray, first: int) -> Score:
        """``first`` is the first env that took the step, from whose info Gymnasium takes the dtypes."""
        raise NotImplementedError

    def speed(self, now: np.ndarray, before: np.ndarray) -> np.ndarray:
        return (now - before) / (self.dt * self.env.frame_skip)

    def pose(self, left_out: int) -> np.ndarray:
        return self.qpos[:, left_out:] if self.env._exclude_current_positions_from_observation else self.qpos

    def body(self, name: str | int) -> np.ndarray:
        return self.pool.field("xpos")[:, self.pool.model.body(name).id]


def joined(*parts: np.ndarray) -> np.ndarray:
    return np.concatenate([part.reshape(len(part), -1) if part.ndim > 2 else part for part in parts], axis=1)


def sum_of_squares(rows: np.ndarray) -> np.ndarray:
    """Row by row in memory, so that NumPy adds in the order that it uses for one row."""
    return np.add.reduce(np.square(rows, order="C").reshape(len(rows), -1), axis=1)


def length(rows: np.ndarray) -> np.ndarray:
    return np.sqrt(np.vecdot(rows, rows))


def between(values: np.ndarray, limits: Sequence[float]) -> np.ndarray:
    low, high = limits
    return (low < values) & (values < high)


def falls(env: Any, is_healthy: np.ndarray) -> np.ndarray | None:
    return ~is_healthy if env._terminate_when_unhealthy else None


def bonus_v4(env: Any, is_healthy: np.ndarray) -> np.ndarray:
    """Version 4 also pays for the step in which the episode ends."""
    return (is_healthy | bool(env._terminate_when_unhealthy)).astype(np.float64) * env._healthy_reward
