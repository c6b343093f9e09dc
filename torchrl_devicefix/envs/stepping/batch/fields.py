"""Finding a field of MuJoCo's model or data, or one object's part of it, by name."""

from __future__ import annotations

import contextlib
import difflib
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from torchrl_devicefix.envs.stepping.batch.pool import TERRAIN, Pool, model_field, write_field

Key = str | tuple[str, str]
"""A field, such as ``"opt.gravity"``, or a field and an object, such as ``("body_mass", "torso")``."""

# The methods of MjModel and MjData that show one object, each with the model's count of such objects.
_KINDS = {
    **{kind: f"n{kind}" for kind in ("body", "geom", "site", "tendon", "sensor", "light", "pair", "numeric", "hfield")},
    **{"joint": "njnt", "actuator": "nu", "camera": "ncam", "material": "nmat", "equality": "neq", "keyframe": "nkey"},
}
_PREFIXES = {"joint": "jnt_", "camera": "cam_", "material": "mat_", "equality": "eq_", "keyframe": "key_"}
_MOST_CHOICES = 40


class Place(NamedTuple):
    """Some elements of a flattened field, and the shape in which a user sees them."""

    key: Key
    field: str
    elements: slice
    shape: tuple[int, ...]

    def of(self, rows: np.ndarray) -> np.ndarray:
        """A copy of this part of each row."""
        return rows.reshape(len(rows), -1)[:, self.elements].reshape(len(rows), *self.shape).copy()

    def write(self, model: Any, value: np.ndarray) -> None:
        whole = np.array(model_field(model, self.field))
        whole.reshape(-1)[self.elements] = value.reshape(-1)
        write_field(model, self.field, whole)


def in_model(pool: Pool, key: Key) -> Place:
    from mujoco.batch import DATA_FIELDS, MODEL_FIELDS

    if (place := pool.places.get(("model", _checked(key)))) is None:
        field = key if isinstance(key, str) else key[0]
        if field not in pool.baseline:
            if field in MODEL_FIELDS:
                raise KeyError(f"{field!r} is empty, because the model has no object of that kind.")
            advice = "It is a field of the data." if field in DATA_FIELDS else _hint(field, pool.baseline)
            raise KeyError(f"The model has no field {field!r} in which the envs can differ. {advice}".strip())
        place = pool.places["model", key] = _find(pool.model, pool.model, key, model_field(pool.model, field))
    return place


def in_data(pool: Pool, key: Key) -> Place:
    from mujoco.batch import DATA_FIELDS

    if (place := pool.places.get(("data", _checked(key)))) is None:
        field = key if isinstance(key, str) else key[0]
        if field not in DATA_FIELDS:
            advice = "It is a field of the model." if field in pool.baseline else _hint(field, DATA_FIELDS)
            raise KeyError(f"The data has no field {field!r} of a fixed size. {advice}".strip())
        place = pool.places["data", key] = _find(pool.model, pool.data, key, getattr(pool.data, field))
    return place


def to_set(pool: Pool, key: Key) -> Place:
    """``in_model``, for a field that a user may set."""
    import mujoco

    place, model = in_model(pool, key), mujoco.MjModel
    if pool.baseline[place.field].dtype.kind != "f" or place.field == TERRAIN:
        raise ValueError(f"{place.field!r} is part of the model's structure or assets, and cannot be set for each env.")
    if place.field in model._setconst_outputs and place.field not in model._setconst_inputs:
        raise ValueError(f"{place.field!r} cannot be set, because MuJoCo derives it from other fields.")
    return place


def _checked(key: Any) -> Key:
    if isinstance(key, str) or (type(key) is tuple and len(key) == 2 and all(isinstance(part, str) for part in key)):
        return key
    raise TypeError(f"Expected a field, or a field and a name such as ('body_mass', 'torso'), but got {key!r}.")


def _find(model: Any, struct: Any, key: Key, whole: Any) -> Place:
    if isinstance(key, str):
        return Place(key, key, slice(None), np.shape(whole))
    field, name = key
    if (part := _part(model, struct, field, name, whole)) is None:
        names = {
            getattr(model, kind)(index).name for kind, count in _KINDS.items() for index in range(getattr(model, count))
        }
        known = sorted(own for own in names if own and _part(model, struct, field, own, whole) is not None)
        choices = f"The choices are {', '.join(known)}." if 0 < len(known) <= _MOST_CHOICES else ""
        raise KeyError(f"{field!r} has no part named {name!r}. {f'{_hint(name, known)} {choices}'.strip()}".strip())
    start = (part.ctypes.data - whole.ctypes.data) // whole.itemsize
    return Place(key, field, slice(start, start + part.size), () if part.size == 1 else part.shape)


def _part(model: Any, struct: Any, field: str, name: str, whole: Any) -> np.ndarray | None:
    """MuJoCo shows an object as views of most fields, so its part of one is the view that lies within that field."""
    for kind in _KINDS if isinstance(whole, np.ndarray) else ():
        with contextlib.suppress(AttributeError, KeyError):
            views = getattr(struct, kind)(name)
            for attribute in dir(views):
                if not attribute.startswith("_") and attribute != "moment":  # which is computed, and not a view
                    part = getattr(views, attribute)
                    if isinstance(part, np.ndarray) and np.may_share_memory(part, whole):
                        return part
            if field.startswith(_PREFIXES.get(kind, f"{kind}_")) and len(whole) == getattr(model, _KINDS[kind]):
                return whole[views.id, ...]
    return None


def _hint(name: str, known: Collection[str]) -> str:
    near = [f"opt.{name}"] if f"opt.{name}" in known else difflib.get_close_matches(name, known, n=1)
    return f"Did you mean {near[0]!r}?" if near else ""
