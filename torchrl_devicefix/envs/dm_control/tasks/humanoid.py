"""A humanoid that stands, walks or runs."""

from __future__ import annotations

from typing import Any

import numpy as np

from torchrl_devicefix.envs.dm_control.tasks.formulas import (
    ZX,
    ZZ,
    Arrays,
    Formulas,
    Z,
    bell,
    bell_of_element,
    into_frame,
    length,
    mean,
    positive,
    ramp,
    thrift,
)


class Humanoid(Formulas):
    def locate(self, arrays: Arrays) -> None:
        names = ("torso", "head", "left_hand", "left_foot", "right_hand", "right_foot")
        self.torso, self.head, *self.limbs = (arrays.row("xpos", arrays.body(name)) for name in names)
        self.frame = arrays.row("xmat", arrays.body("torso"), 9)
        self.joints = self.qpos[7:]  # after the free joint
        self.velocity = arrays.sensor("torso_subtreelinvel")

    def observe(self, task: Any) -> dict[str, Any]:
        if task._pure_state:
            return {"position": self.qpos, "velocity": self.qvel}
        return {
            "joint_angles": self.joints,
            "head_height": self.head[Z],
            "extremities": np.concatenate([into_frame(limb - self.torso, self.frame) for limb in self.limbs]),
            "torso_vertical": self.frame[ZX:],
            "com_velocity": self.velocity,
            "velocity": self.qvel,
        }

    def reward(self, task: Any) -> Any:
        height, goal, drift = self.domain._STAND_HEIGHT, task._move_speed, self.velocity[:Z]
        posture = bell(positive(height - self.head[Z]), height / 4) * ramp(positive(0.9 - self.frame[ZZ]), 1.9)
        if goal == 0:
            pace = mean(bell_of_element(drift, 2))
        else:
            pace = (5 * ramp(positive(goal - length(drift)), goal) + 1) / 6
        return (4 + mean(thrift(self.ctrl))) / 5 * posture * pace
