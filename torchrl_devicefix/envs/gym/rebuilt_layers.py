"""What a layer that a pickle builds anew needs in order to go on: its attributes, its model's edits and its physics."""

from __future__ import annotations

import contextlib
import functools
import io
import pickle
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from torchrl_devicefix.simulation import ale_state, libraries, memory, streams
from torchrl_devicefix.simulation.engines import Atari, Engine, MuJoCo, engines_in
from torchrl_devicefix.simulation.kinds import Kind, is_never_copied
from torchrl_devicefix.simulation.members import members, write_members
from torchrl_devicefix.simulation.mujoco_model import ModelSetUp
from torchrl_devicefix.simulation.simulation import Simulation
from torchrl_devicefix.state import codec
from torchrl_devicefix.state.transaction import transaction
from torchrl_devicefix.workers.gym_layers import is_gym

_LARGEST_CONSTANT = 1 << 16  # a larger value that the run has not changed is left to the constructor
# The state, and all that Gymnasium's own envs read before they step. The rest follows from it.
_ENOUGH_DATA = (
    *("qpos", "qvel", "act", "history", "ctrl", "qacc_warmstart", "qfrc_applied", "xfrc_applied", "eq_active"),
    *("mocap_pos", "mocap_quat", "userdata", "plugin_state", "xpos", "xipos", "geom_xpos", "site_xpos"),
)


def read(simulation: Simulation, with_streams: bool) -> dict[str, bytes]:
    """Raises if the run has changed something that cannot be pickled."""
    layers = simulation.layers()
    is_reviewed = all(libraries.is_library(type(layer)) for layer in layers.values())
    rebuilt = {name: layer for name, layer in layers.items() if is_gym(layer, ".utils", "EzPickle")}
    changed = _changed_attributes(simulation) if rebuilt else set()
    found = {}
    for name, layer in rebuilt.items():
        own, engines = members(layer, Kind.OBJECT), _engines(layer)
        kept = [key for key, value in own.items() if _is_carried(layer, value, (name, key) in changed, with_streams)]
        attributes = _pickled(layer, {key: own[key] for key in kept}, with_streams)
        physics = {key: _read_engine(layer, engine, is_reviewed) for key, engine in engines.items()}
        found[name] = zlib.compress(codec.dumps((attributes, physics, with_streams)))
    return found


def write(simulation: Simulation, saved: Mapping[str, bytes]) -> None:
    with transaction():
        for name, data in saved.items():
            attributes, physics, with_streams = codec.loads(zlib.decompress(data))
            layer = simulation.layers()[name]
            for key, engine in _engines(layer).items():
                if key in physics:
                    _write_engine(engine, physics[key], with_streams)
            own = members(layer, Kind.OBJECT)
            write_members(layer, Kind.OBJECT, own | _Reader(attributes, layer).load(), own)


def _engines(layer: Any) -> dict[str, Engine]:
    return {key: engine for key, _, engine in engines_in(layer, members(layer, Kind.OBJECT)) if engine is not None}


def _changed_attributes(simulation: Simulation) -> set[tuple[str, Any]]:
    if (set_up := simulation.watch.set_up) is None:
        return set()
    changed = [(node, key) for node, _, keys in set_up.changed_members() for key in keys or [None]]
    found = set()
    for node, key in (*changed, *((node, None) for node in set_up.changed_leaves())):
        while node.parent is not None:
            node, key = node.parent, node.step
        found.add((node.step, key))
    return found


def _is_carried(layer: Any, value: Any, has_changed: bool, with_streams: bool) -> bool:
    if is_never_copied(value) or (not has_changed and is_gym(value, ".spaces", "Space")):
        return False
    if (
        isinstance(value, np.ndarray)
        and not memory.owns_its_bytes(memory.root_of(value))
        and _is_of_an_engine(layer, value)
    ):
        return False
    if has_changed:
        return True
    with contextlib.suppress(Exception):  # such as a lambda, which the constructor makes again
        return bool(_pickled(layer, value, with_streams, _LARGEST_CONSTANT))
    return False


def _is_of_an_engine(layer: Any, array: np.ndarray) -> bool:
    return any(
        np.may_share_memory(array, own) for engine in _engines(layer).values() for own in engine.arrays().values()
    )


def _read_engine(layer: Any, engine: Engine, is_reviewed: bool) -> dict[str, Any]:
    saved = engine.read()
    if isinstance(engine, Atari):
        return saved
    import mujoco

    as_built = ModelSetUp()
    with contextlib.suppress(AttributeError, ValueError):  # without its file, the whole model is carried
        as_built = ModelSetUp(model := mujoco.MjModel.from_xml_path(layer.fullpath))
        as_built.read_large(model, as_set_up=True)
    if is_reviewed and not engine.model.opt.enableflags:
        saved = {**saved, "data": {name: own for name, own in saved["data"].items() if name in _ENOUGH_DATA}}
        saved.pop("whole", None)
    return {**saved, "model": as_built.progress(engine.model)}


def _write_engine(engine: Engine, saved: Mapping[str, Any], with_streams: bool) -> None:
    engine.prepare(saved)
    if isinstance(engine, MuJoCo):
        ModelSetUp().restore(engine.model, saved["model"], is_new=True)
    write = functools.partial(engine.write, saved)
    ale_state.keep_stream(engine.env, write) if isinstance(engine, Atari) and not with_streams else write()


def _pickled(layer: Any, value: Any, with_streams: bool, limit: int | None = None) -> bytes:
    _Writer(file := _LimitedFile(limit), layer, with_streams).dump(value)
    return file.getvalue()


class _LimitedFile(io.BytesIO):
    def __init__(self, limit: int | None) -> None:
        super().__init__()
        self._limit = limit

    def write(self, data: Any) -> int:
        if self._limit is not None and self.tell() + memoryview(data).nbytes > self._limit:
            raise OverflowError
        return super().write(data)


class _Writer(pickle.Pickler):
    """The layer, its engines and its renderer are those of the copy. So are the streams of an env without a seed."""

    def __init__(self, file: io.BytesIO, layer: Any, with_streams: bool) -> None:
        super().__init__(file, protocol=5)
        own = members(layer, Kind.OBJECT).items()
        self._names = {id(layer): "", **{id(value): key for key, value in own if is_never_copied(value)}}
        self._with_streams = with_streams

    def persistent_id(self, value: Any) -> Any:
        if not self._with_streams and isinstance(value, np.random.Generator):
            return id(value), type(value.bit_generator).__name__
        return self._names.get(id(value))


class _Reader(pickle.Unpickler):
    def __init__(self, data: bytes, layer: Any) -> None:
        super().__init__(io.BytesIO(data))
        self._layer, self._streams = layer, dict[Any, Any]()

    def persistent_load(self, name: Any) -> Any:
        if isinstance(name, tuple):
            return self._streams.setdefault(name, streams.unseeded_stream(name[1]))
        return vars(self._layer)[name] if name else self._layer
