"""A planar biped that stands, walks or runs."""

from __future__ import annotations

from typing import Any

import numpy as np

from torchrl_devicefix.envs.dm_control.tasks.formulas import (
    XX,
    XZ,
    ZZ,
    Arrays,
    Formulas,
    X,
    Z,
    bell,
    positive,
    ramp,
)


class PlanarWalker(Formulas):
    def locate(self, arrays: Arrays) -> None:
        bodies, torso = range(1, arrays.layout.nbody), arrays.body("torso")
        self.xmat, self.axes = arrays.data("xmat"), np.array([9 * body + axis for body in bodies for axis in (XX, XZ)])
        self.torso, self.frame = arrays.row("xpos", torso), arrays.row("xmat", torso, 9)
        self.velocity = arrays.sensor("torso_subtreelinvel")

    def observe(self, task: Any) -> dict[str, Any]:
        return {"orientations": self.xmat[self.axes], "height": self.torso[Z], "velocity": self.qvel}

    def reward(self, task: Any) -> Any:
        height, goal = self.domain._STAND_HEIGHT, task._move_speed
        posture = (3 * bell(positive(height - self.torso[Z]), height / 2) + (1 + self.frame[ZZ]) / 2) / 4
        if goal == 0:
            return posture
        return posture * (5 * ramp(positive(goal - self.velocity[X]), goal / 2, at_margin=0.5) + 1) / 6
