"""The Python side of a simulation: counters, task attributes, observation buffers and random streams.

Simulators have no interface for these, so they are found by walking the objects that the environment holds.
"""

from __future__ import annotations

import contextlib
import random
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

import numpy as np

from torchrl_devicefix.state import codec
from torchrl_devicefix.state.components import guard_contents, refill
from torchrl_devicefix.state.transaction import on_failure

STREAMS = (np.random.RandomState, np.random.Generator, random.Random)
# The physics has a module of its own, and the rest holds no state of a simulation.
_NOT_ENTERED = (
    *("mujoco.", "dm_control.mujoco.", "dm_control.mjcf.", "dm_control._render.", "dm_env.specs."),
    *("logging.", "threading.", "_thread.", "weakref.", "pathlib.", "torch.", "torchrl.", "numpy."),
)
# These hold a script's settings, which stay the script's even where it changes them as it runs.
_CONFIGURATION = ("argparse.", "omegaconf.")
_SCALARS = frozenset((type(None), bool, int, float, str))


def attributes(obj: Any) -> dict[str, Any]:
    """An object's own attributes, slots included. The suite's wrappers forward ``getattr``, which this avoids."""
    found: dict[str, Any] = {}
    for cls in type(obj).__mro__:
        slots = vars(cls).get("__slots__", ())
        for name in [slots] if isinstance(slots, str) else slots:
            if not name.startswith("__"):
                with contextlib.suppress(AttributeError):
                    found[name] = object.__getattribute__(obj, name)
    with contextlib.suppress(AttributeError):
        found.update(object.__getattribute__(obj, "__dict__"))
    return found


def is_a(obj: Any, module: str, name: str) -> bool:
    """``isinstance`` for a class of a module that need not be installed or imported."""
    cls = getattr(sys.modules.get(module), name, None)
    return cls is not None and isinstance(obj, cls)


def walk(env: Any) -> Iterator[tuple[str, Any, dict[Any, Any]]]:
    """Yield the path of every object within ``env``, the object, and those of its attributes that are plain data."""
    queue, seen = deque([("env", env)]), {}
    while queue:
        path, obj = queue.popleft()
        # It has no state, so a state moves between envs with and without pixels.
        while type(obj).__module__ == "dm_control.suite.wrappers.pixels":
            obj = obj._env
        if id(obj) in seen:
            continue
        seen[id(obj)] = obj
        plain = {}
        for name, value in _members(obj).items():
            if _is_plain(value):
                plain[name] = value
            elif _is_entered(value):
                queue.append((f"{path}.{name}", value))
        yield path, obj, plain


def streams(env: Any) -> dict[str, Any]:
    """The random number generators within ``env`` by path, nearest first."""
    return {path: obj for path, obj, _ in walk(env) if isinstance(obj, STREAMS)}


def configuration_paths(env: Any) -> tuple[str, ...]:
    return tuple(f"{path}." for path, obj, _ in walk(env) if _comes_from(obj, _CONFIGURATION))


def write(env: Any, values: Mapping[str, Mapping[Any, Any]], stream_states: Mapping[str, Any]) -> None:
    """Set attributes and streams by path. Callbacks and other objects stay, and no attribute is removed."""
    for path, obj, plain in list(walk(env)):
        if isinstance(obj, STREAMS) and path in stream_states:
            on_failure(set_stream_state, obj, stream_state(obj))
            set_stream_state(obj, stream_states[path])
        members = _members(obj)
        for name, value in values.get(path, {}).items():
            if name not in members or (name in plain and (value := _merged(plain[name], value)) is not plain[name]):
                _assign(obj, name, value)


def opaque_parts(env: Any) -> list[str]:
    """The paths of objects whose state is kept outside Python."""
    open_types = (*STREAMS, Mapping, list, tuple, deque, set, frozenset, bytes, range, slice)
    return [
        path
        for path, obj, _ in walk(env)
        if not (isinstance(obj, open_types) or hasattr(obj, "__dict__") or hasattr(obj, "__slots__"))
    ]


def stream_state(stream: Any) -> Any:
    if isinstance(stream, np.random.RandomState):
        return stream.get_state(legacy=False)
    return stream.getstate() if isinstance(stream, random.Random) else stream.bit_generator.state


def set_stream_state(stream: Any, state: Any) -> None:
    if isinstance(stream, np.random.RandomState):
        stream.set_state(state)
    elif isinstance(stream, random.Random):
        stream.setstate(state)
    else:
        stream.bit_generator.state = state


def _is_plain(value: Any) -> bool:
    if type(value) is np.ndarray:
        return value.dtype.kind in "biufc"
    try:
        if type(value) in (dict, OrderedDict, defaultdict, list, tuple):  # without a copy of the arrays in them
            return all(map(_is_plain, value.items() if isinstance(value, dict) else value))
        return type(value) in _SCALARS or bool(codec.dumps(value, with_torch=False))
    except (codec.NotPlainError, RecursionError):
        return False


def _members(obj: Any) -> dict[Any, Any]:
    if isinstance(obj, STREAMS) or _comes_from(obj, _CONFIGURATION):
        return {}
    if isinstance(obj, dict):
        return {key: value for key, value in obj.items() if type(key) in (str, int)}
    return dict(enumerate(obj)) if isinstance(obj, list | tuple | deque) else attributes(obj)


def _comes_from(value: Any, packages: tuple[str, ...]) -> bool:
    return any(f"{base.__module__}.".startswith(packages) for base in type(value).__mro__)


def _is_entered(value: Any) -> bool:
    cls = type(value)
    if issubclass(cls, STREAMS):
        return True
    if issubclass(cls, type | ModuleType) or _comes_from(value, _NOT_ENTERED):
        return False
    return not callable(value) or cls.__module__ not in ("builtins", "functools")


def _merged(current: Any, value: Any) -> Any:
    """What to bind. An equal value stays, for it may be a view of the physics, and a container is filled in place."""
    if current is value or type(current) is not type(value):
        return value
    if isinstance(current, dict):
        value = {key: _merged(current[key], item) if key in current else item for key, item in value.items()}
    elif codec.dumps(current) == codec.dumps(value):
        return current
    elif not isinstance(current, list | deque | set):
        return value
    guard_contents(current)
    refill(current, value)
    return current


def _assign(obj: Any, name: Any, value: Any) -> None:
    if isinstance(obj, dict) or (isinstance(obj, list | deque) and name < len(obj)):
        guard_contents(obj)
        obj[name] = value
    elif not isinstance(obj, list | deque | tuple):
        if name in (own := attributes(obj)):
            on_failure(object.__setattr__, obj, name, own[name])
        else:
            on_failure(object.__delattr__, obj, name)
        object.__setattr__(obj, name, value)
