"""The data of a MuJoCo simulation, all of which is progress."""

from __future__ import annotations

import ctypes
import functools
import itertools
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from torchrl_devicefix.state import codec

# Addresses in the process that made them.
_POINTERS = ("plugin_data",)
# What the first half of a step leaves for the second. DMControl ends its steps between the two.
_CONSTRAINTS = ("efc_type", "efc_id", "efc_pos", "efc_margin", "efc_frictionloss", "efc_D", "efc_vel", "efc_aref")
_CONTACTS = ("geom", "dist", "pos", "frame", "friction")


def read_data(model: Any, data: Any) -> dict[str, Any]:
    arrays = {name: getattr(data, name).copy() for name in _lasting_arrays(model)}
    saved = {"names": zlib.crc32(model.names), "time": data.time, "data": arrays}
    # A plugin's data holds addresses, which MuJoCo's own format would carry into another process.
    return saved if model.nplugin or _follows_from_arrays(model, data) else {**saved, "whole": _packed(data)}


def check_model(model: Any, saved: Mapping[str, Any]) -> None:
    if saved["names"] != zlib.crc32(model.names):
        raise ValueError("its MuJoCo model has other bodies, joints or geoms")


def write_data(model: Any, data: Any, saved: Mapping[str, Any]) -> None:
    import mujoco

    write_again = write_arrays(model, data, saved)
    if "whole" in saved and saved["whole"]["layout"] == _layout(data):
        mujoco.mj_copyData(data, model, _unpacked(data, saved["whole"]))
    else:
        mujoco.mj_forward(model, data)  # rebuilds the contacts, on which dm_control's next step relies
    write_again()  # either way loses some, such as the accelerations of the last step


def write_arrays(model: Any, data: Any, saved: Mapping[str, Any]) -> Callable[[], None]:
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
    counts = {name: getattr(data, name) for name in _counts_left_out(data)}
    return {"layout": _layout(data), "start": whole[:1], "rest": zlib.compress(rest, 1), "counts": counts}


def _counts_left_out(data: Any) -> list[str]:
    names = (name for name in public_names(data.__class__) if name.startswith("flg_") or name.endswith("_awake"))
    return [name for name in names if isinstance(getattr(data, name), int)]


def _unpacked(like: Any, packed: dict[str, Any]) -> Any:
    data = like.__class__.__new__(like.__class__)
    data.__setstate__(packed["start"] + like.model.__getstate__() + codec.inflated(packed["rest"]))
    if _layout(data) != _layout(like):
        raise ValueError("its MuJoCo data is damaged")
    for name in packed["counts"].keys() & _counts_left_out(like):
        setattr(data, name, packed["counts"][name])
    if signature := getattr(like, "signature", 0):  # ``bind`` checks it, the format lacks it, and it has no setter
        own, new = (ctypes.cast(each._address, ctypes.POINTER(ctypes.c_uint64)) for each in (like, data))
        new[next(index for index in itertools.count() if own[index] == signature)] = signature
    return data


@functools.cache
def public_names(struct: Any) -> list[str]:
    return [name for name in dir(struct) if not name.startswith("_") and isinstance(getattr(struct, name), property)]


def fields_of(struct: Any) -> dict[str, Any]:
    values = {name: getattr(struct, name) for name in public_names(struct.__class__)}
    return {name: value for name, value in values.items() if type(value) in (int, float, np.ndarray)}


def arrays_of(struct: Any) -> dict[str, np.ndarray]:
    """Views of a struct's arrays. For one that is not allocated, MuJoCo hands out fresh memory instead."""
    arrays = {name: value for name, value in fields_of(struct).items() if isinstance(value, np.ndarray)}
    return {name: a for name, a in arrays.items() if a.size and not a.flags.owndata and name not in _POINTERS}


def _lasting_arrays(model: Any) -> list[str]:
    """The arrays of the data, less those of contacts and constraints, which move about and follow from the rest."""
    import mujoco

    return list(arrays_of(mujoco.MjData(model)))


def _matched(targets: dict[str, np.ndarray], values: dict[str, np.ndarray]) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    pairs = {name: (targets[name], value) for name, value in values.items() if name in targets}
    for name, (target, value) in pairs.items():
        if target.shape != value.shape:
            raise ValueError(f"its MuJoCo array {name} has the shape {value.shape}, and this env's {target.shape}")
    return pairs
