"""A finger that spins or turns a hinged body."""

from __future__ import annotations

from typing import Any

import numpy as np

from torchrl_devicefix.envs.dm_control.tasks.formulas import (
    Arrays,
    Formulas,
    length,
    within,
)


class Spin(Formulas):
    def locate(self, arrays: Arrays) -> None:
        self.sensors = arrays.data("sensordata")
        self.angles = arrays.readings("proximal", "distal")
        self.speeds = arrays.readings("proximal_velocity", "distal_velocity", "hinge_velocity")
        self.touches = arrays.readings("touchtop", "touchbottom")
        self.spin = arrays.sensor("hinge_velocity")
        self.tip, self.hinge, self.target = (arrays.sensor(name)[::2] for name in ("tip", "spinner", "target"))
        self.target_size = arrays.size("site_size", arrays.site("target"))

    def observe(self, task: Any) -> dict[str, Any]:
        return {
            "position": np.concatenate((self.sensors[self.angles], self.tip - self.hinge)),
            "velocity": self.sensors[self.speeds],
            "touch": np.log1p(self.sensors[self.touches]),
        }

    def reward(self, task: Any) -> Any:
        return within(self.spin[0], -np.inf, -self.domain._SPIN_VELOCITY)


class Turn(Spin):
    def observe(self, task: Any) -> dict[str, Any]:
        return {**super().observe(task), "target_position": self.target - self.hinge, "dist_to_target": self._miss()}

    def reward(self, task: Any) -> Any:
        return within(self._miss(), -np.inf, 0)

    def _miss(self) -> Any:
        return length((self.target - self.hinge) - (self.tip - self.hinge)) - self.target_size[0]
