"""The Python side of a simulation: counters, task attributes, observation buffers and random streams.

Simulators have no interface for these, so they are found by walking the objects that the environment holds.
"""

from __future__ import annotations

import contextlib
import functools
import random
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any

import numpy as np

from torchrl_devicefix.state import codec
from torchrl_devicefix.state.guards import guard_items, refill
from torchrl_devicefix.state.transaction import on_failure

# Says whether a member of an object, given with its name, belongs to the simulation.
Wanted = Callable[[Any, Any, Any], bool] | None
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


def module_of(cls: type) -> str:
    return str(getattr(cls, "__module__", ""))  # SWIG's classes have none


def is_stream(obj: Any) -> bool:
    return _is_stream_class(type(obj))  # type: ignore[arg-type]


def walk(env: Any, wanted: Wanted = None) -> Iterator[tuple[str, Any, dict[Any, Any]]]:
    """Yield the path of every object within ``env``, the object, and those of its attributes that are plain data."""
    queue, seen = deque([("env", env)]), {}
    while queue:
        path, obj = queue.popleft()
        # It has no state, so a state moves between envs with and without pixels.
        while module_of(type(obj)) == "dm_control.suite.wrappers.pixels":
            obj = obj._env
        if id(obj) in seen:
            continue
        seen[id(obj)] = obj
        plain = {}
        for name, value in members(obj, wanted).items():
            if is_plain(value):
                plain[name] = value
            elif is_entered(value):
                queue.append((f"{path}.{name}", value))
        yield path, obj, plain


def streams(env: Any) -> dict[str, Any]:
    """The random number generators within ``env`` by path, nearest first."""
    return {path: obj for path, obj, _ in walk(env) if is_stream(obj)}


def configuration_paths(env: Any) -> tuple[str, ...]:
    return tuple(f"{path}." for path, obj, _ in walk(env) if comes_from(obj, _CONFIGURATION))


def write(
    env: Any, values: Mapping[str, Mapping[Any, Any]], stream_states: Mapping[str, Any], wanted: Wanted = None
) -> None:
    """Set attributes and streams by path. Callbacks and other objects stay, and no attribute is removed."""
    objects = list(walk(env, wanted))
    _write_shared_arrays(objects, values)
    for path, obj, plain in objects:
        if is_stream(obj) and path in stream_states:
            on_failure(set_stream_state, obj, stream_state(obj))
            set_stream_state(obj, stream_states[path])
        present = members(obj)
        for name, value in values.get(path, {}).items():
            if name not in present or (name in plain and (value := _merged(plain[name], value)) is not plain[name]):
                assign(obj, name, value)


def opaque_parts(env: Any) -> list[str]:
    """The paths of objects whose state is kept outside Python."""
    open_types = (Mapping, list, tuple, deque, set, frozenset, bytes, range, slice)
    return [
        path
        for path, obj, _ in walk(env)
        if not (is_stream(obj) or isinstance(obj, open_types) or hasattr(obj, "__dict__") or hasattr(obj, "__slots__"))
    ]


def stream_state(stream: Any) -> Any:
    if isinstance(stream, np.random.RandomState):
        return stream.get_state(legacy=False)
    if is_a(stream, "torch", "Generator"):
        return stream.get_state()
    return stream.getstate() if isinstance(stream, random.Random) else stream.bit_generator.state


def set_stream_state(stream: Any, state: Any) -> None:
    if isinstance(stream, np.random.RandomState) or is_a(stream, "torch", "Generator"):
        stream.set_state(state)
    elif isinstance(stream, random.Random):
        stream.setstate(state)
    else:
        stream.bit_generator.state = state


def new_stream(state: Any) -> Any:
    """A stream of the kind that has such a state."""
    if not isinstance(state, dict):
        return sys.modules["torch"].Generator() if codec.is_tensor(state) else random.Random()
    bits = getattr(np.random, state["bit_generator"])()
    return np.random.RandomState(bits) if "has_gauss" in state else np.random.Generator(bits)


def is_plain(value: Any) -> bool:
    if type(value) in _SCALARS:
        return True
    if type(value) is np.ndarray or isinstance(value, np.number | np.bool_):
        return value.dtype.kind in codec.ARRAY_KINDS
    if codec.is_tensor(value):
        return value.is_cpu and not value.requires_grad and not value.is_sparse
    try:
        if type(value) in (dict, OrderedDict, defaultdict, list, tuple, deque):  # without a copy of the arrays in them
            if len(value) > 32 and codec.dumps_native(value) is not None:
                return True
            return all(map(is_plain, value.items() if isinstance(value, dict) else value))
        return bool(codec.dumps(value, with_torch=False))
    except (codec.NotPlainError, RecursionError):
        return False


def members(obj: Any, wanted: Wanted = None) -> dict[Any, Any]:
    if wanted is not None:
        return {name: value for name, value in members(obj).items() if wanted(obj, name, value)}
    if is_stream(obj) or comes_from(obj, _CONFIGURATION):
        return {}
    if isinstance(obj, dict):
        return {key: value for key, value in obj.items() if type(key) in (str, int)}
    return dict(enumerate(obj)) if isinstance(obj, list | tuple | deque) else attributes(obj)


def comes_from(value: Any, packages: tuple[str, ...]) -> bool:
    return _is_from(type(value), packages)  # type: ignore[arg-type]


@functools.lru_cache(maxsize=4096)
def _is_stream_class(cls: type) -> bool:
    of_torch = any((module_of(base), base.__name__) == ("torch._C", "Generator") for base in cls.__mro__)
    return of_torch or issubclass(cls, np.random.RandomState | np.random.Generator | random.Random)


@functools.lru_cache(maxsize=4096)
def _is_from(cls: type, packages: tuple[str, ...]) -> bool:
    return any(f"{module_of(base)}.".startswith(packages) for base in cls.__mro__)


def is_entered(value: Any) -> bool:
    cls = type(value)
    if is_stream(value):
        return True
    if issubclass(cls, type | ModuleType) or comes_from(value, _NOT_ENTERED):
        return False
    return not callable(value) or module_of(cls) not in ("builtins", "functools")


def _write_shared_arrays(objects: list[tuple[str, Any, Any]], values: Mapping[str, Mapping[Any, Any]]) -> None:
    """An array that has other holders, or views, is filled in place. Any other may have been handed out, and stays."""
    held = [(path, name, own) for path, _, plain in objects for name, own in plain.items() if type(own) is np.ndarray]
    holders = Counter(id(own if own.base is None else own.base) for _, _, own in held)
    for path, name, own in held:
        if own.base is None and holders.pop(id(own), 0) > 1 and own.flags.writeable:
            value = values.get(path, {}).get(name, own)
            if value is not own and type(value) is np.ndarray and (value.shape, value.dtype) == (own.shape, own.dtype):
                guard_items(own)
                own[...] = value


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
    guard_items(current)
    refill(current, value)
    return current


def assign(obj: Any, name: Any, value: Any) -> None:
    if isinstance(obj, dict) or (isinstance(obj, list | deque) and name < len(obj)):
        guard_items(obj)
        obj[name] = value
    elif not isinstance(obj, list | deque | tuple):
        if name in (own := attributes(obj)):
            on_failure(object.__setattr__, obj, name, own[name])
        else:
            on_failure(object.__delattr__, obj, name)
        object.__setattr__(obj, name, value)


def remove(obj: Any, name: Any) -> None:
    if isinstance(obj, dict):
        guard_items(obj)
        del obj[name]
    elif not isinstance(obj, list | deque | tuple):
        on_failure(object.__setattr__, obj, name, attributes(obj)[name])
        object.__delattr__(obj, name)
