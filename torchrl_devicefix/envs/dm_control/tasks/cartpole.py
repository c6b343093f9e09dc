"""A cart with a chain of one or more poles."""

from __future__ import annotations

from typing import Any

import numpy as np

from torchrl_devicefix.envs.dm_control.tasks.formulas import (
    BELL_SCALE,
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

_SLIDE, _HINGE = 2, 3  # mjtJoint


class Balance(Formulas):
    @classmethod
    def variant(cls, arrays: Arrays) -> type[Formulas]:
        return _ManyWithOnePole if arrays.data("qpos").ndim == 2 and _has_one_plain_pole(arrays) else cls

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


def _has_one_plain_pole(arrays: Arrays) -> bool:
    """Whether every simulation has a slider, and then a hinge about Y that is upright at zero."""
    plain = {"jnt_axis": [1, 0, 0, 0, 1, 0], "body_quat": [1, 0, 0, 0] * 3, "qpos0": [0, 0]}
    model = arrays.layout
    return (
        all(np.array_equal(arrays.model(name), values) for name, values in plain.items())
        and model.jnt_type.tolist() == [_SLIDE, _HINGE]
        and model.joint("slider").id == 0
        and not model.nsensor
    )


class _ManyWithOnePole(Formulas):
    """The physics is so cheap that each numpy call counts, and so does the pass that works out the pole's frame."""

    reads_only_state = True

    def locate(self, arrays: Arrays) -> None:
        (self.cart, self.angle), self.spin, self.force = self.qpos, self.qvel[1], self.ctrl[0]
        self.position, self.factors = np.empty((3, len(self.cart))), np.empty((3, len(self.cart)))
        self.position_rows, self.factor_rows = tuple(self.position), (*self.factors, self.factors[:2])
        self.steepness = np.array([[-0.5 * (BELL_SCALE / margin) ** 2] * len(self.cart) for margin in (2, 5)])

    def observe(self, task: Any) -> dict[str, Any]:
        cart, cosine, sine = self.position_rows
        cart[...] = self.cart
        np.cos(self.angle, cosine)
        np.sin(self.angle, sine)
        return {"position": self.position, "velocity": self.qvel}

    def reward(self, task: Any) -> Any:
        if task._sparse:
            return within(self.cart, *task._CART_RANGE) * within(np.cos(self.angle), *task._ANGLE_COSINE_RANGE)
        centred, calm, upright, bells = self.factor_rows
        np.square(self.cart, centred)
        np.square(self.spin, calm)
        np.exp(np.multiply(bells, self.steepness, bells), bells)
        np.cos(self.angle, upright)
        self.factors += 1.0
        return centred * calm * upright * np.fmax(5.0 - np.square(self.force), 4.0) / 40.0
