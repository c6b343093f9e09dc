"""The MuJoCo side of a simulation: the model, which tasks randomise, and the data."""

from __future__ import annotations

import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

from torchrl_devicefix.envs.dm_control.plain_values import decode, encode

# Tens of megabytes that hardly any task changes. A state holds them only if they differ from those at the start.
_ASSETS = ("tex_data", "mesh_", "skin_", "bvh_", "oct_")
_LARGE_BYTES = 1 << 16
# A rendering context has its own copy of these.
_UPLOADED = ("tex_", "mesh_", "skin_", "hfield_")
# Addresses in the process that made them.
_POINTERS = ("plugin_data",)


def asset_checksums(physics: Any) -> dict[str, int]:
    arrays = _arrays(physics.model.ptr).items()
    return {name: zlib.crc32(a.data) for name, a in arrays if name.startswith(_ASSETS) and a.nbytes > _LARGE_BYTES}


def capture(physics: Any, original_assets: dict[str, int]) -> dict[str, Any]:
    model, data = physics.model.ptr, physics.data.ptr
    left_out = {name: crc for name, crc in asset_checksums(physics).items() if original_assets.get(name) == crc}
    return {
        "names": zlib.crc32(model.names),
        "assets": left_out,
        "model": encode({name: array for name, array in _arrays(model).items() if name not in left_out}),
        "options": encode(_fields(model.opt)),
        "data": encode({name: getattr(data, name) for name in _lasting_arrays(model)}),
        "time": data.time,
        "dirty": getattr(physics, "_dirty", None),
    }


def prepare_restore(physics: Any, saved: dict[str, Any]) -> Callable[[], None]:
    """Check that ``saved`` fits ``physics``, and return the function that writes it."""
    import mujoco

    model, data = physics.model.ptr, physics.data.ptr
    if saved["names"] != zlib.crc32(model.names):
        raise ValueError("its MuJoCo model has other bodies, joints or geoms")
    model_arrays = _matched(_arrays(model), decode(saved["model"]))
    data_arrays = _matched({name: getattr(data, name) for name in _lasting_arrays(model)}, decode(saved["data"]))
    for name, crc in saved["assets"].items():
        if hasattr(model, name) and zlib.crc32(getattr(model, name)) != crc:
            raise ValueError(f"its MuJoCo model has other textures or meshes ({name})")
    options = {name: value for name, value in decode(saved["options"]).items() if hasattr(model.opt, name)}

    def write_data() -> None:
        data.time = saved["time"]
        for target, value in data_arrays.values():
            target[...] = value

    def write() -> None:
        for name, (target, value) in model_arrays.items():
            if name.startswith(_UPLOADED) and physics._contexts and not np.array_equal(target, value):
                physics._free_rendering_contexts()
            target[...] = value
        for name, value in options.items():
            setattr(model.opt, name, value)
        write_data()
        mujoco.mj_forward(model, data)  # rebuilds the contacts, on which dm_control's next step relies
        write_data()  # and overwrites accelerations and sensors, which the original had from its last step
        if saved["dirty"] is not None:
            physics._dirty = saved["dirty"]

    return write


def _fields(struct: Any) -> dict[str, Any]:
    values = {name: getattr(struct, name) for name in dir(struct) if not name.startswith("_")}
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
    """Pair arrays by name. One that only the saving or the loading version of MuJoCo has is passed over."""
    pairs = {name: (targets[name], value) for name, value in values.items() if name in targets}
    for name, (target, value) in pairs.items():
        if target.shape != value.shape:
            raise ValueError(f"its MuJoCo array {name} has the shape {value.shape}, and this env's {target.shape}")
    return pairs
