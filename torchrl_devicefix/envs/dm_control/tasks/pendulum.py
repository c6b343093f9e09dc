"""A pendulum with a weak motor."""

from __future__ import annotations

from typing import Any

from torchrl_devicefix.envs.dm_control.tasks.formulas import (
    XZ,
    ZZ,
    Arrays,
    Formulas,
    within,
)


class SwingUp(Formulas):
    def locate(self, arrays: Arrays) -> None:
        self.frame = arrays.row("xmat", arrays.body("pole"), 9)
        hinge = arrays.layout.joint("hinge").dofadr[0]
        self.spin = self.qvel[hinge : hinge + 1]

    def observe(self, task: Any) -> dict[str, Any]:
        return {"orientation": self.frame[ZZ :: XZ - ZZ], "velocity": self.spin}

    def reward(self, task: Any) -> Any:
        return within(self.frame[ZZ], self.domain._COSINE_BOUND, 1)
