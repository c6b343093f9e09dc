"""A cup that has to catch the ball that hangs from it."""

from __future__ import annotations

from typing import Any

from torchrl_devicefix.envs.dm_control.tasks.formulas import (
    Arrays,
    Formulas,
    X,
    Z,
)


class BallInCup(Formulas):
    def locate(self, arrays: Arrays) -> None:
        self.cup = arrays.row("site_xpos", arrays.site("target"))
        self.cup_size = arrays.size("site_size", arrays.site("target"))
        self.ball = arrays.row("xpos", arrays.body("ball"))
        self.ball_size = arrays.size("geom_size", arrays.geom("ball"))

    def observe(self, task: Any) -> dict[str, Any]:
        return {"position": self.qpos, "velocity": self.qvel}

    def reward(self, task: Any) -> Any:
        return (self._fits(X) & self._fits(Z)).astype(float)

    def _fits(self, axis: int) -> Any:
        return abs(self.cup[axis] - self.ball[axis]) < self.cup_size[axis] - self.ball_size[0]
