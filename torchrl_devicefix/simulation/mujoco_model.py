"""The set-up of a MuJoCo model. Scripts and tasks write into the same arrays, so it is kept element by element."""

from __future__ import annotations

import operator
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from torchrl_devicefix.simulation.mujoco_data import arrays_of, fields_of, public_names
from torchrl_devicefix.state.guards import guard_items
from torchrl_devicefix.state.transaction import on_failure

# By name: the shape, the flat indices that have changed or None for all, and their values.
Changes = dict[str, tuple[tuple[int, ...], np.ndarray | None, np.ndarray]]
_STRUCTS = ("opt", "stat", "vis.global_", "vis.headlight", "vis.map", "vis.quality", "vis.rgba", "vis.scale")
_OF_THE_RENDERER = ("vis.global_.offwidth", "vis.global_.offheight")
_SIZES = ("nq", "nv", "nu", "nbody", "ngeom", "nsite", "nbvh")
_LARGEST_COPY = 1 << 16  # textures and meshes are known by their checksums


class _Layout(NamedTuple):
    small: dict[str, tuple[np.dtype[Any], tuple[int, ...]]]
    numbers: tuple[str, ...]
    large: tuple[str, ...]
    read_numbers: Callable[[Any], tuple[Any, ...]]


class Values(NamedTuple):
    """A copy of all but the large arrays, in one piece that is quick to take and to compare."""

    layout: _Layout
    data: bytes

    def arrays(self) -> dict[str, np.ndarray]:
        found, offset = {}, 0
        for name, (dtype, shape) in self.layout.small.items():
            found[name] = np.ndarray(shape, dtype, self.data, offset)
            offset += found[name].nbytes
        numbers = np.frombuffer(self.data, np.float64, offset=offset)
        return found | {name: numbers[index, ...] for index, name in enumerate(self.layout.numbers)}


_layouts: dict[tuple[int, ...], _Layout] = {}


class _Reader:
    """MuJoCo takes longer to hand out a model's arrays than they take to copy, so they are asked for once."""

    def __init__(self, model: Any) -> None:
        key = model.nbuffer, zlib.crc32(model.names), *operator.attrgetter(*_SIZES)(model)
        if key not in _layouts:
            if len(_layouts) > 64:  # a composer task may build a new model for each episode
                _layouts.clear()
            _layouts[key] = _layout_of(model)
        self.model, self.layout = model, _layouts[key]
        self._arrays = operator.attrgetter(*self.layout.small)(model)

    def read(self) -> Values:
        numbers = np.array(self.layout.read_numbers(self.model), np.float64)
        return Values(self.layout, b"".join((*self._arrays, numbers.data)))


class ModelSetUp:
    """``model`` is passed to each call, since a task may replace it. Without one here, all of it is progress."""

    def __init__(self, model: Any = None) -> None:
        self._reader: _Reader | None = None
        self.values = self.seen = None if model is None else self._read(model)
        self.checksums: dict[str, int | None] = {}

    def note_progress(self, model: Any) -> None:
        self.seen = self._read(model)

    def take_edits(self, model: Any) -> None:
        now, seen = self._read(model), self.seen
        if self.values is not None and seen is not None and now.data != seen.data:
            arrays = self.values.arrays()
            for name, (shape, indices, values) in _difference(seen.arrays(), now.arrays()).items():
                if name in arrays and arrays[name].shape == shape:
                    arrays[name] = _changed(name, arrays[name], (shape, indices, values))
            self.values = Values(self.values.layout, b"".join(array.tobytes() for array in arrays.values()))
        self.seen = now

    def read_large(self, model: Any, as_set_up: bool) -> None:
        """Those that have changed are set-up, or else progress from here on."""
        for name in self._reader_of(model).layout.large if self.values is not None else ():
            if (known := self.checksums.get(name, 0)) is not None:
                now = zlib.crc32(getattr(model, name))
                self.checksums[name] = now if as_set_up or now == known else None

    def progress(self, model: Any, left_out: Collection[str] = (), whole: Collection[str] = ()) -> Changes:
        now = self._read(model)
        changes = {} if now == self.values else _difference(self._arrays(), now.arrays())
        for name in (*self._large_changes(model, now), *whole):
            changes[name] = (array := getattr(model, name)).shape, None, array.ravel().copy()
        return {name: change for name, change in changes.items() if name not in left_out}

    def describe(self, progress: Changes, left_out: Collection[str] = ()) -> dict[str, int]:
        """Checksums of the set-up, less what that progress replaces."""
        found = {name: own for name, own in self.checksums.items() if own is not None and name not in progress}
        for name, array in self._arrays().items():
            shape, indices, _ = progress.get(name, (array.shape, (), None))
            if indices is not None and shape == array.shape:
                found[name] = zlib.crc32(np.delete(array, indices).tobytes() if len(indices) else array.tobytes())
        return {name: own for name, own in found.items() if name not in left_out}

    def restore(self, model: Any, progress: Changes, is_new: bool = False, left_out: Collection[str] = ()) -> list[str]:
        """Give the model this set-up and that progress, and name what has changed. A new one has none to undo."""
        now = self._read(model)
        own = now.arrays() | {name: getattr(model, name) for name in now.layout.large}
        targets = (
            {}
            if is_new
            else {
                name: array for name, array in self._arrays().items() if name in own and array.shape == own[name].shape
            }
        )
        for name in () if is_new or self.values is None else self._large_changes(model, now):
            if name not in progress:
                raise ValueError(
                    f"its model's {name} has changed, and is too large to have been kept; load into a new env"
                )
        for name in progress.keys() & own.keys():  # what this version of MuJoCo lacks is passed over
            targets[name] = _changed(name, targets.get(name, own[name]), progress[name])
        written = [
            name for name, array in targets.items() if name not in left_out and array.tobytes() != own[name].tobytes()
        ]
        for name in written:
            _write(model, name, targets[name])
        return written

    def end(self) -> None:
        self.seen = self._reader = None

    def _reader_of(self, model: Any) -> _Reader:
        if self._reader is None or self._reader.model is not model:
            self._reader = _Reader(model)
        return self._reader

    def _read(self, model: Any) -> Values:
        return self._reader_of(model).read()

    def _arrays(self) -> dict[str, np.ndarray]:
        return {} if self.values is None else self.values.arrays()

    def _large_changes(self, model: Any, now: Values) -> Iterator[str]:
        return (name for name in now.layout.large if self.checksums.get(name) != zlib.crc32(getattr(model, name)))


def _layout_of(model: Any) -> _Layout:
    fields: dict[str, Any] = arrays_of(model) | {
        name: getattr(model, name) for name in public_names(model.__class__) if name.startswith("flg_")
    }
    for path in _STRUCTS:
        fields |= {f"{path}.{name}": value for name, value in fields_of(operator.attrgetter(path)(model)).items()}
    arrays = {name: value for name, value in fields.items() if isinstance(value, np.ndarray)}
    small = {name: (array.dtype, array.shape) for name, array in arrays.items() if array.nbytes <= _LARGEST_COPY}
    numbers = tuple(name for name in fields if name not in arrays and name not in _OF_THE_RENDERER)
    return _Layout(small, numbers, tuple(name for name in arrays if name not in small), operator.attrgetter(*numbers))


def _difference(old: Mapping[str, np.ndarray], new: Mapping[str, np.ndarray]) -> Changes:
    changes: Changes = {}
    for name, array in new.items():
        if name not in old or old[name].shape != array.shape:
            changes[name] = array.shape, None, array.ravel()
        elif old[name].tobytes() != array.tobytes():
            as_bytes = f"V{array.itemsize}"  # so that NaN equals itself
            indices = np.flatnonzero(old[name].ravel().view(as_bytes) != array.ravel().view(as_bytes))
            changes[name] = array.shape, indices, array.ravel()[indices]
    return changes


def _changed(name: str, array: np.ndarray, change: tuple[Any, ...]) -> np.ndarray:
    shape, indices, values = change
    if shape != array.shape:
        raise ValueError(f"its MuJoCo array {name} has the shape {shape}, and this env's {array.shape}")
    (array := array.copy()).flat[slice(None) if indices is None else indices] = values
    return array


def _write(model: Any, name: str, value: np.ndarray) -> None:
    path, _, field = name.rpartition(".")
    struct = operator.attrgetter(path)(model) if path else model
    if isinstance(own := getattr(struct, field), np.ndarray):
        guard_items(own)
        own[...] = value
    else:
        on_failure(setattr, struct, field, own)
        setattr(struct, field, type(own)(value))
