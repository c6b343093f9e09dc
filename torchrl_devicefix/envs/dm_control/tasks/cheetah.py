"""A planar runner."""

from __future__ import annotations

from typing import Any

import numpy as np

from torchrl_devicefix.envs.dm_control.tasks.formulas import (
    Arrays,
    Formulas,
    X,
    positive,
    ramp,
)


class Cheetah(Formulas):
    def locate(self, arrays: Arrays) -> None:
        self.pose, self.velocity = self.qpos[1:], arrays.sensor("torso_subtreelinvel")

    def observe(self, task: Any) -> dict[str, Any]:
        return {"position": self.pose, "velocity": self.qvel}

    def reward(self, task: Any) -> Any:
        goal = self.domain._RUN_SPEED
        if self.qpos.ndim == 2 and goal > 0:  # each call of numpy's counts in so cheap a batch
            return np.fmin(positive(self.velocity[X] / goal), 1.0)
        return ramp(positive(goal - self.velocity[X]), goal)
