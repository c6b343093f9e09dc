"""MuJoCo and ALE, as an object within an env holds them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from torchrl_devicefix.simulation import ale_state, mujoco_data
from torchrl_devicefix.simulation.kinds import Kind, traits_of
from torchrl_devicefix.state.classes import is_a
from torchrl_devicefix.state.transaction import on_failure

_UPLOADED = ("tex_", "mesh_", "skin_", "hfield_")  # a rendering context has its own copy of these


@dataclass
class MuJoCo:
    """``physics`` is dm_control's object around the two, if there is one."""

    model: Any
    data: Any
    physics: Any = None

    def read(self) -> dict[str, Any]:
        return {**mujoco_data.read_data(self.model, self.data), "dirty": getattr(self.physics, "_dirty", None)}

    def prepare(self, saved: Mapping[str, Any]) -> None:
        mujoco_data.check_model(self.model, saved)
        on_failure(self.write, self.read())

    def write(self, saved: Mapping[str, Any]) -> None:
        mujoco_data.write_data(self.model, self.data, saved)
        if self.physics is not None and saved.get("dirty") is not None:
            self.physics._dirty = saved["dirty"]

    def note_written(self, names: list[str]) -> None:
        if self.physics is not None and self.physics._contexts and any(name.startswith(_UPLOADED) for name in names):
            self.physics._free_rendering_contexts()
            on_failure(self.physics._free_rendering_contexts)

    def arrays(self) -> dict[str, np.ndarray]:
        """Those of which an env may keep a view."""
        parts = {"model": self.model, "data": self.data}
        return {
            f"{part}.{name}": own
            for part, struct in parts.items()
            for name, own in mujoco_data.arrays_of(struct).items()
        }


@dataclass
class Atari:
    env: Any
    model = None

    def read(self) -> dict[str, Any]:
        return ale_state.read(self.env)

    def prepare(self, saved: Mapping[str, Any]) -> None:
        ale_state.check(self.env, saved)
        on_failure(self.write, self.read())

    def write(self, saved: Mapping[str, Any]) -> None:
        ale_state.write(self.env, saved)

    def arrays(self) -> dict[str, np.ndarray]:
        return {}


Engine = MuJoCo | Atari


def engines_in(holder: Any, members: Mapping[Any, Any]) -> Iterator[tuple[Any, Any, Engine | None]]:
    """The key and the object of each engine among an object's members. ``None`` is one that cannot be saved."""
    held = {key: value for key, value in members.items() if traits_of(type(value)).kind is Kind.ENGINE}
    models = [value for value in held.values() if is_a(value, "mujoco", "MjModel")]
    for key, value in held.items():
        if is_a(value, "mujoco", "MjData"):
            # A copied MjData has a model of its own, and not the one with which the env steps it.
            yield key, value, MuJoCo(models[0] if len(models) == 1 else value.model, value)
        elif is_a(value, "dm_control.mujoco.engine", "Physics"):
            yield key, value.data.ptr, MuJoCo(value.model.ptr, value.data.ptr, value)
        elif not is_a(value, "mujoco", "MjModel"):
            yield key, value, Atari(holder) if is_a(holder, "ale_py.env", "AtariEnv") else None
