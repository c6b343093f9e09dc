"""The MuJoCo side of a simulation: the model, which tasks randomise, and the data."""

from __future__ import annotations

import copy
import ctypes
import functools
import itertools
import operator
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

from torchrl_devicefix.state.guards import guard_items
from torchrl_devicefix.state.transaction import on_failure

# A rendering context has its own copy of these.
UPLOADED = ("tex_", "mesh_", "skin_", "hfield_")
# Addresses in the process that made them.
_POINTERS = ("plugin_data",)
_STRUCTS = ("opt", "stat", "vis.global_", "vis.headlight", "vis.map", "vis.quality", "vis.rgba", "vis.scale")
# What the first half of a step leaves for the second. DMControl ends its steps between the two.
_CONSTRAINTS = ("efc_type", "efc_id", "efc_pos", "efc_margin", "efc_frictionloss", "efc_D", "efc_vel", "efc_aref")
_CONTACTS = ("geom", "dist", "pos", "frame", "friction")


def read_model(model: Any) -> dict[str, dict[str, Any]]:
    """Views of a model's arrays, and its options."""
    return {"model": _arrays(model), "options": {name: getattr(*place) for name, place in _options(model).items()}}


def write_model(model: Any, settings: dict[str, Any]) -> list[str]:
    """Undo ``read_model``, and name the arrays that have changed. What this version of MuJoCo lacks is passed over."""
    written = []
    for name, (target, value) in _matched(_arrays(model), settings["model"]).items():
        if not np.may_share_memory(target, value) and target.tobytes() != value.tobytes():
            guard_items(target)
            target[...] = value
            written.append(name)
    for name, place in _options(model).items():
        own = getattr(*place)
        if not np.array_equal(own, value := settings["options"].get(name, own)):
            on_failure(setattr, *place, copy.copy(own))
            setattr(*place, value)
    return written


def read_data(model: Any, data: Any) -> dict[str, Any]:
    arrays = {name: getattr(data, name).copy() for name in _lasting_arrays(model)}
    saved = {"names": zlib.crc32(model.names), "time": data.time, "data": arrays}
    # A plugin's data holds addresses, which MuJoCo's own format would carry into another process.
    return saved if model.nplugin or _follows_from_arrays(model, data) else {**saved, "whole": _packed(data)}


def check_model(model: Any, saved: dict[str, Any]) -> None:
    if saved["names"] != zlib.crc32(model.names):
        raise ValueError("its MuJoCo model has other bodies, joints or geoms")


def write_data(model: Any, data: Any, saved: dict[str, Any]) -> None:
    import mujoco

    write_again = write_arrays(model, data, saved)
    if "whole" in saved and saved["whole"]["layout"] == _layout(data):
        mujoco.mj_copyData(data, model, _unpacked(data, saved["whole"]))
    else:
        mujoco.mj_forward(model, data)  # rebuilds the contacts, on which dm_control's next step relies
    write_again()  # either way loses some, such as the accelerations of the last step


def write_arrays(model: Any, data: Any, saved: dict[str, Any]) -> Callable[[], None]:
    """The part of ``write_data`` that needs no more of the model than its sizes. Returns a way to repeat it."""
    arrays = _matched({name: getattr(data, name) for name in _lasting_arrays(model)}, saved["data"])

    def write() -> None:
        data.time = saved["time"]
        for target, value in arrays.values():
            target[...] = value

    write()
    return write


def _follows_from_arrays(model: Any, data: Any) -> bool:
    """Not with sleeping bodies, or where the positions or the model have changed since the contacts were found."""
    import mujoco

    if model.opt.enableflags & int(getattr(mujoco.mjtEnableBit, "mjENBL_SLEEP", 0)):
        return False
    mujoco.mj_copyData(trial := mujoco.MjData(model), model, data)
    try:
        for stage in (mujoco.mj_fwdPosition, mujoco.mj_comVel, mujoco.mj_referenceConstraint):
            stage(model, trial)  # mj_forward would also run a user's controller
    except mujoco.FatalError:
        return False
    pairs = [(data, trial, name) for name in _CONSTRAINTS] + [(data.contact, trial.contact, name) for name in _CONTACTS]
    return all(np.array_equal(getattr(own, name), getattr(rebuilt, name)) for own, rebuilt, name in pairs)


def _layout(data: Any) -> tuple[int, ...]:
    import mujoco

    return mujoco.mj_version(), data.nbuffer, data.narena


def _packed(data: Any) -> dict[str, Any]:
    """MuJoCo's own format is one byte, the model and the data. The model, with its meshes and textures, is cut out."""
    import mujoco

    mujoco.mj_copyData(twin := mujoco.MjData(data.model), data.model, data)
    for timer in twin.timer:  # so that equal runs give equal bytes
        timer.duration = 0
    whole = twin.__getstate__()
    rest = memoryview(whole)[1 + len(data.model.__getstate__()) :]
    left_out = [name for name in _public_names(data.__class__) if name.startswith("flg_") or name.endswith("_awake")]
    counts = {name: value for name in left_out if isinstance(value := getattr(data, name), int)}
    return {"layout": _layout(data), "start": whole[:1], "rest": zlib.compress(rest, 1), "counts": counts}


def _unpacked(like: Any, packed: dict[str, Any]) -> Any:
    data = like.__class__.__new__(like.__class__)
    data.__setstate__(packed["start"] + like.model.__getstate__() + zlib.decompress(packed["rest"]))
    for name, value in packed["counts"].items():
        setattr(data, name, value)
    if signature := getattr(like, "signature", 0):  # ``bind`` checks it, the format lacks it, and it has no setter
        own, new = (ctypes.cast(each._address, ctypes.POINTER(ctypes.c_uint64)) for each in (like, data))
        new[next(index for index in itertools.count() if own[index] == signature)] = signature
    return data


def _options(model: Any) -> dict[str, tuple[Any, str]]:
    """The struct and the field of each setting that is not among the model's arrays."""
    places = {name: (model, name) for name in _public_names(model.__class__) if name.startswith("flg_")}
    for path in _STRUCTS:
        struct = operator.attrgetter(path)(model)
        places |= {f"{path}.{name}".removeprefix("opt."): (struct, name) for name in _fields(struct)}
    return places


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
