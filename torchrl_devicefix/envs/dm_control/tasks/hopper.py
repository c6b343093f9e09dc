"""A planar leg that stands or hops."""

from __future__ import annotations

from typing import Any

import numpy as np

from torchrl_devicefix.envs.dm_control.tasks.formulas import (
    Arrays,
    Formulas,
    X,
    Z,
    mean,
    positive,
    ramp,
    thrift,
    within,
)


class Hopper(Formulas):
    def locate(self, arrays: Arrays) -> None:
        self.pose, self.velocity = self.qpos[1:], arrays.sensor("torso_subtreelinvel")
        self.torso, self.foot = (arrays.row("xipos", arrays.body(name)) for name in ("torso", "foot"))
        self.sensors, self.touches = arrays.data("sensordata"), arrays.readings("touch_toe", "touch_heel")

    def observe(self, task: Any) -> dict[str, Any]:
        return {"position": self.pose, "velocity": self.qvel, "touch": np.log1p(self.sensors[self.touches])}

    def reward(self, task: Any) -> Any:
        standing = within(self.torso[Z] - self.foot[Z], self.domain._STAND_HEIGHT, 2)
        if not task._hopping:
            return standing * ((mean(thrift(self.ctrl)) + 4) / 5)
        goal = self.domain._HOP_SPEED
        return standing * ramp(positive(goal - self.velocity[X]), goal / 2, at_margin=0.5)
