"""Two links that reach for a target."""

from __future__ import annotations

from typing import Any

from torchrl_devicefix.envs.dm_control.tasks.formulas import (
    Arrays,
    Formulas,
    Z,
    length,
    within,
)


class Reacher(Formulas):
    def locate(self, arrays: Arrays) -> None:
        geoms = arrays.geom("target"), arrays.geom("finger")
        self.target, self.finger = (arrays.row("geom_xpos", geom)[:Z] for geom in geoms)
        self.target_size, self.finger_size = (arrays.size("geom_size", geom) for geom in geoms)

    def observe(self, task: Any) -> dict[str, Any]:
        return {"position": self.qpos, "to_target": self.target - self.finger, "velocity": self.qvel}

    def reward(self, task: Any) -> Any:
        return within(length(self.target - self.finger), 0, self.target_size[0] + self.finger_size[0])
