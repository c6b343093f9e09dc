"""Reading the data of a batch's simulations, and setting or redrawing the model of each."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from torchrl_devicefix.envs.stepping.batch import fields
from torchrl_devicefix.envs.stepping.batch.fields import Key, Place
from torchrl_devicefix.envs.stepping.batch.pool import Pool
from torchrl_devicefix.simulation.digests import TooLargeError, checksum_of
from torchrl_devicefix.simulation.streams import guard_stream
from torchrl_devicefix.state.transaction import outside_any_transaction, transaction

Edit = list[tuple[Place, np.ndarray]]
Draw = Callable[[Any, "BuiltModel"], Mapping[Key, Any]]


class BuiltModel:
    """The values of one env's model as it was built: ``model["body_mass"]`` or ``model["body_mass", "torso"]``."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool

    def __getitem__(self, key: Key) -> np.ndarray:
        place = fields.in_model(self._pool, key)
        return place.of(self._pool.baseline[place.field][None])[0]


class BatchPhysics:
    """The methods that both kinds of batch have. The envs are those of ``_pools()``, one pool after another."""

    _draw: Draw | None = None

    def get_data(self, field: str, name: str | None = None) -> np.ndarray:
        """Copy a field of MuJoCo's data, such as ``"qpos"`` or ``"xpos"``, with a row for each env.

        Args:
            field: The name of the field in ``MjData``.
            name: Of a body, joint, geom, site, sensor or the like, to get only its part.

        Raises:
            KeyError: There is no such field or name.
        """
        key = field if name is None else (field, name)
        with self._script_reading():
            return _joined(key, [fields.in_data(pool, key).of(pool.data_rows(field)) for pool in self._pools()])

    def get_model(self, field: str, name: str | None = None) -> np.ndarray:
        """Copy a field of MuJoCo's model, such as ``"body_mass"`` or ``"opt.gravity"``, with a row for each env.

        The arguments are as in ``get_data``.
        """
        key = field if name is None else (field, name)
        return _joined(key, [fields.in_model(pool, key).of(pool.model_rows(field)) for pool in self._pools()])

    def set_model(self, values: Mapping[Key, Any]) -> None:
        """Set model values from now on. The constants that MuJoCo derives from them follow.

        Args:
            values: By field, or by field and name. Each has a row for each env, as ``get_model`` returns it, or is
                one row for all.

        Raises:
            KeyError: There is no such field or name.
            ValueError: A value has the wrong shape or is not finite, or its field cannot be set. Nothing has changed.
        """
        pools, edits, first = self._pools(), [], 0
        size = sum(pool.size for pool in pools)
        for pool in pools:
            own = [(place, _rows(place, value, size)) for place, value in _located(pool, values, "set_model takes")]
            edits.append({index: [(place, rows[first + index]) for place, rows in own] for index in range(pool.size)})
            first += pool.size
        with self._script_editing(), editing(pools):
            for pool, own_edits in zip(pools, edits, strict=True):
                _apply(pool, own_edits)

    def redraw_model(self, draw: Draw | None) -> None:
        """Draw model values anew for an env whenever it is reset. ``None`` ends that, and leaves the last values.

        Args:
            draw: Takes the env's random stream and the model as it was built. Returns that env's values, by the keys
                that ``set_model`` takes. It is called after any seeding, before the env's own reset.
        """
        if draw is not None and not callable(draw):
            raise TypeError(f"redraw_model takes a function of a random stream and a model, or None, but got {draw!r}.")
        vars(self)["_draw"] = draw  # a module would otherwise become a part of the env

    def _describe_draw(self) -> str:
        """By which a load tells another function, as anywhere in a set-up: its name, and what it holds."""
        if (named := self._draw) is None:
            return ""
        while isinstance(named, functools.partial):
            named = named.func
        name = getattr(named, "__name__", type(named).__name__)
        try:
            return f"{name} {checksum_of(self._draw)}"
        except TooLargeError:
            return name

    def _pools(self) -> Sequence[Pool]:
        raise NotImplementedError

    def _script_reading(self) -> contextlib.AbstractContextManager[object]:
        """Around a script's look at the data, which may use the bench."""
        return contextlib.nullcontext()

    def _script_editing(self) -> contextlib.AbstractContextManager[None]:
        """Around a script's edit of the models."""
        raise NotImplementedError


def redraw(draw: Draw, streams: Sequence[tuple[Pool, Mapping[int, Any]]]) -> None:
    """For the envs whose streams are given by index. If it raises, no model and no stream has changed."""
    with outside_any_transaction(), transaction(), editing([pool for pool, _ in streams]):
        for pool, own in streams:
            built, edits = BuiltModel(pool), {}
            for index, stream in own.items():
                guard_stream(stream)
                values = _located(pool, draw(stream, built), "The function of redraw_model must return")
                edits[index] = [(place, _row(place, value)) for place, value in values]
            _apply(pool, edits)


@contextlib.contextmanager
def editing(pools: Sequence[Pool]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for pool in pools:
            stack.enter_context(pool.undoing_failed_edits())
        yield


def _apply(pool: Pool, edits: Mapping[int, Edit]) -> None:
    import mujoco

    model, scratch = pool.model, pool.running.scratch
    read_switches = attrgetter(*model._setconst_scalars)  # one model has them for all envs
    switches = read_switches(model)
    for index, edit in edits.items():
        pool.load_model(index)
        before = [(place, place.of(pool.model_rows(place.field)[index : index + 1])) for place, _ in edit]
        try:
            _write(model, edit, scratch)
            if read_switches(model) != switches:
                raise mujoco.FatalError("they switch a part of the engine on or off, which all envs share")
        except mujoco.FatalError as error:
            _write(model, before, scratch)
            names = ", ".join(repr(place.key) for place, _ in edit)
            raise ValueError(f"MuJoCo cannot take these values of {names}: {error}.") from None
        pool.store_model(index)


def _write(model: Any, edit: Edit, scratch: Any) -> None:
    import mujoco

    for place, value in edit:
        place.write(model, value)
    mujoco.mj_setConst(model, scratch)


def _located(pool: Pool, values: Any, subject: str) -> Edit:
    if not isinstance(values, Mapping):
        raise TypeError(f"{subject} a dict of values by field, such as {{'body_mass': masses}}, but got {values!r}.")
    return [(fields.to_set(pool, key), _numbers(key, value)) for key, value in values.items()]


def _numbers(key: Key, value: Any) -> np.ndarray:
    try:
        array = np.array(
            value.detach().cpu().double().numpy() if isinstance(value, torch.Tensor) else value, np.float64
        )
    except (TypeError, ValueError) as error:
        raise ValueError(f"The value of {key!r} must be an array of numbers: {error}") from None
    if not np.isfinite(array).all():
        raise ValueError(f"The value of {key!r} must be finite.")
    return array


def _row(place: Place, value: np.ndarray) -> np.ndarray:
    if value.shape != place.shape:
        raise ValueError(f"One env's value of {place.key!r} must have the shape {place.shape}, but has {value.shape}.")
    return value


def _rows(place: Place, value: np.ndarray, size: int) -> np.ndarray:
    if value.shape not in (shape := (size, *place.shape), place.shape):
        raise ValueError(
            f"The value of {place.key!r} must have the shape {shape}, or {place.shape} for all envs, "
            f"but has {value.shape}."
        )
    return np.broadcast_to(value, shape)


def _joined(key: Key, parts: list[np.ndarray]) -> np.ndarray:
    if len(shapes := {part.shape[1:] for part in parts}) > 1:
        raise ValueError(f"{key!r} has the shapes {sorted(shapes)} in the tasks of this batch. Ask for a part by name.")
    return np.concatenate(parts)
