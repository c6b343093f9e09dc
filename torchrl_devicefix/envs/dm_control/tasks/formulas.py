"""What the formulas of all domains share.

A formula is written once. Its arrays are flat, and those of a batch have the simulations along a second axis, so an
element is either a number or a row of numbers. For one simulation every operation rounds as dm_control's does.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

X, Y, Z = 0, 1, 2
XX, XZ, ZX, ZZ = 0, 2, 6, 8  # within a rotation matrix
BELL_SCALE = np.sqrt(-2 * np.log(0.1))


@dataclass(frozen=True)
class Arrays:
    """Gives live views of MuJoCo's fields by name. ``layout`` is a model in which to look up ids and sizes."""

    layout: Any
    data: Callable[[str], np.ndarray]
    model: Callable[[str], np.ndarray]

    def body(self, name: str) -> int:
        return self.layout.body(name).id

    def geom(self, name: str) -> int:
        return self.layout.geom(name).id

    def site(self, name: str) -> int:
        return self.layout.site(name).id

    def row(self, field: str, index: int, width: int = 3) -> np.ndarray:
        """The part of a field of the data that belongs to one body, geom or site."""
        return self.data(field)[index * width : (index + 1) * width]

    def size(self, field: str, index: int) -> np.ndarray:
        return self.model(field)[index * 3 : (index + 1) * 3]

    def sensor(self, name: str) -> np.ndarray:
        sensor = self.layout.sensor(name)
        return self.data("sensordata")[sensor.adr[0] : sensor.adr[0] + sensor.dim[0]]

    def readings(self, *sensors: str | int) -> np.ndarray:
        """Where these sensors write in ``sensordata``."""
        found = map(self.layout.sensor, sensors)
        return np.array([sensor.adr[0] + offset for sensor in found for offset in range(sensor.dim[0])], np.intp)


class Formulas:
    """One of the suite's task classes. Settings of the task, of its module and of the model are read at every call."""

    helpers: ClassVar[tuple[str, ...]] = ()
    """Functions of the domain's module that the task calls at a step."""
    reads_only_state = False
    """Whether it needs no frame and no sensor, so that MuJoCo need not work them out after a step."""

    def __init__(self, arrays: Arrays, domain: Any) -> None:
        self.domain = domain
        self.qpos, self.qvel, self.ctrl = map(arrays.data, ("qpos", "qvel", "ctrl"))
        self.locate(arrays)

    @classmethod
    def variant(cls, arrays: Arrays) -> type[Formulas]:
        """The class to use for these arrays."""
        return cls

    def locate(self, arrays: Arrays) -> None:
        raise NotImplementedError

    def observe(self, task: Any) -> dict[str, Any]:
        """The observation. It may hold views of the simulation."""
        raise NotImplementedError

    def reward(self, task: Any) -> Any:
        raise NotImplementedError


def positive(value: Any) -> Any:
    if type(value) is np.ndarray:
        return np.fmax(value, 0.0)
    return value if value > 0 else 0.0


def within(value: Any, low: Any, high: Any) -> Any:
    inside = (low <= value) & (value <= high)
    return inside.astype(float) if type(inside) is np.ndarray else 1.0 if inside else 0.0


def bell(gap: Any, margin: Any) -> Any:
    """1 where there is no gap, and 0.1 where it is as wide as the margin."""
    if _is_sharp(margin):
        return within(gap, 0, 0)
    return np.exp(-0.5 * (gap / margin * BELL_SCALE) ** 2)


def bell_of_element(gap: Any, margin: float) -> Any:
    """``bell`` for an element of a vector. numpy squares a vector by a product, and a number by ``pow``."""
    scaled = gap / margin * BELL_SCALE
    return np.exp(-0.5 * (scaled * scaled))


def ramp(gap: Any, margin: Any, at_margin: float = 0) -> Any:
    """Falls in a straight line from 1 where there is no gap, down to 0."""
    if _is_sharp(margin):
        return within(gap, 0, 0)
    return positive(1 - gap / margin * (1 - at_margin))


def thrift(ctrl: Any) -> Any:
    """1 for an idle actuator, and 0 for one at full strength."""
    return positive(1 - ctrl * ctrl)


def mean(vector: np.ndarray) -> Any:
    return np.add.reduce(vector) / len(vector)


def length(vector: np.ndarray) -> Any:
    return math.sqrt(vector.dot(vector)) if vector.ndim == 1 else np.sqrt(np.add.reduce(vector * vector))


def into_frame(vectors: np.ndarray, frame: np.ndarray) -> np.ndarray:
    """A vector, or a stack of them, in the axes of a rotation matrix. The result is flat."""
    if frame.ndim == 1:
        return vectors.dot(frame.reshape(3, 3)).ravel()
    count = frame.shape[1]
    return np.einsum("...in,ijn->...jn", vectors, frame.reshape(3, 3, count)).reshape(-1, count)


def _is_sharp(margin: Any) -> bool:
    if type(margin) is np.ndarray or margin > 0:
        return False
    if margin < 0:
        raise ValueError(f"A setting of the task gives its reward the margin {margin}, which must be non-negative.")
    return True
