"""A cart with a chain of one or more poles."""

from __future__ import annotations

from typing import Any

import numpy as np

from torchrl_devicefix.envs.dm_control.tasks.formulas import (
    XZ,
    ZZ,
    Arrays,
    Formulas,
    bell,
    bell_of_element,
    mean,
    thrift,
    within,
)


class Balance(Formulas):
    reviewed = "62f57874c9e1b054"

    def locate(self, arrays: Arrays) -> None:
        poles = range(2, arrays.layout.nbody)  # after the world and the cart
        slider = arrays.layout.joint("slider").qposadr[0]
        self.cart, self.spins = self.qpos[slider : slider + 1], self.qvel[1:]
        self.xmat, self.axes = arrays.data("xmat"), np.array([9 * pole + axis for pole in poles for axis in (ZZ, XZ)])
        self.cosines = self.xmat[9 * poles[0] + ZZ :: 9]

    def observe(self, task: Any) -> dict[str, Any]:
        return {"position": np.concatenate((self.cart, self.xmat[self.axes])), "velocity": self.qvel}

    def reward(self, task: Any) -> Any:
        cart = self.cart[0]
        if task._sparse:
            return within(cart, *task._CART_RANGE) * within(self.cosines, *task._ANGLE_COSINE_RANGE).prod(0)
        if len(self.cosines) == len(self.spins) == 1:
            upright, calm = (self.cosines[0] + 1) / 2, bell_of_element(self.spins[0], 5)
        else:
            upright, calm = mean((self.cosines + 1) / 2), bell_of_element(self.spins, 5).min(0)
        return upright * ((4 + thrift(self.ctrl[0])) / 5) * ((1 + calm) / 2) * ((1 + bell(abs(cart), 2)) / 2)
