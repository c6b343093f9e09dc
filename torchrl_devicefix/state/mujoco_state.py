"""The MuJoCo side of a simulation: the model, which tasks randomise, and the data."""

from __future__ import annotations

import functools
import zlib
from typing import Any

import numpy as np

from torchrl_devicefix.state.components import guard_contents
from torchrl_devicefix.state.transaction import on_failure

# A rendering context has its own copy of these.
UPLOADED = ("tex_", "mesh_", "skin_", "hfield_")
# Addresses in the process that made them.
_POINTERS = ("plugin_data",)


def read_model(model: Any) -> dict[str, dict[str, Any]]:
    """Views of a model's arrays, and its options."""
    return {"model": _arrays(model), "options": _fields(model.opt)}


def write_model(model: Any, settings: dict[str, Any]) -> list[str]:
    """Undo ``read_model``, and name the arrays that have changed. What this version of MuJoCo lacks is passed over."""
    written = []
    for name, (target, value) in _matched(_arrays(model), settings["model"]).items():
        if not np.may_share_memory(target, value) and target.tobytes() != value.tobytes():
            guard_contents(target)
            target[...] = value
            written.append(name)
    for name, own in _fields(model.opt).items():
        on_failure(setattr, model.opt, name, np.copy(own) if isinstance(own, np.ndarray) else own)
        setattr(model.opt, name, settings["options"].get(name, own))
    return written


def read_data(model: Any, data: Any) -> dict[str, Any]:
    arrays = {name: getattr(data, name).copy() for name in _lasting_arrays(model)}
    return {"names": zlib.crc32(model.names), "time": data.time, "data": arrays}


def check_model(model: Any, saved: dict[str, Any]) -> None:
    if saved["names"] != zlib.crc32(model.names):
        raise ValueError("its MuJoCo model has other bodies, joints or geoms")


def write_data(model: Any, data: Any, saved: dict[str, Any]) -> None:
    import mujoco

    arrays = _matched({name: getattr(data, name) for name in _lasting_arrays(model)}, saved["data"])

    def write() -> None:
        data.time = saved["time"]
        for target, value in arrays.values():
            target[...] = value

    write()
    mujoco.mj_forward(model, data)  # rebuilds the contacts, on which dm_control's next step relies
    write()  # and overwrites accelerations and sensors, which the original had from its last step


@functools.cache
def _public_names(struct: Any) -> list[str]:
    return [name for name in dir(struct) if not name.startswith("_") and isinstance(getattr(struct, name), property)]


def _fields(struct: Any) -> dict[str, Any]:
    values = {name: getattr(struct, name) for name in _public_names(struct.__class__)}
    return {name: value for name, value in values.items() if type(value) in (int, float, np.ndarray)}


def _arrays(struct: Any) -> dict[str, np.ndarray]:
    """Views of a struct's arrays. For one that is not allocated, MuJoCo hands out fresh memory instead."""
    arrays = {name: value for name, value in _fields(struct).items() if isinstance(value, np.ndarray)}
    return {name: a for name, a in arrays.items() if a.size and not a.flags.owndata and name not in _POINTERS}


def _lasting_arrays(model: Any) -> list[str]:
    """The arrays of the data, less those of contacts and constraints, which move about and follow from the rest."""
    import mujoco

    return list(_arrays(mujoco.MjData(model)))


def _matched(targets: dict[str, np.ndarray], values: dict[str, np.ndarray]) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    pairs = {name: (targets[name], value) for name, value in values.items() if name in targets}
    for name, (target, value) in pairs.items():
        if target.shape != value.shape:
            raise ValueError(f"its MuJoCo array {name} has the shape {value.shape}, and this env's {target.shape}")
    return pairs
