"""Two links, to be swung up by the motor between them."""

from __future__ import annotations

from typing import Any

import numpy as np

from torchrl_devicefix.envs.dm_control.tasks.formulas import (
    XZ,
    ZZ,
    Arrays,
    Formulas,
    bell,
    length,
    positive,
)


class Balance(Formulas):
    def locate(self, arrays: Arrays) -> None:
        arms = [arrays.body("upper_arm"), arrays.body("lower_arm")]
        self.xmat, self.axes = arrays.data("xmat"), np.array([9 * arm + axis for axis in (XZ, ZZ) for arm in arms])
        self.target, self.tip = (arrays.row("site_xpos", arrays.site(name)) for name in ("target", "tip"))
        self.target_size = arrays.size("site_size", arrays.site("target"))

    def observe(self, task: Any) -> dict[str, Any]:
        return {"orientations": self.xmat[self.axes], "velocity": self.qvel}

    def reward(self, task: Any) -> Any:
        return bell(positive(length(self.target - self.tip) - self.target_size[0]), 0 if task._sparse else 1)
