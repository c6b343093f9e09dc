"""The Python side of a simulation: counters, task attributes, observation buffers and random streams.

dm_env has no interface for these, so they are found by walking the objects that the environment holds.
"""

from __future__ import annotations

import random
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any

import numpy as np

from torchrl_devicefix.envs.dm_control.layers import attributes, is_a, is_pixel_wrapper
from torchrl_devicefix.envs.dm_control.plain_values import NotPlainError, decode, encode

STREAMS = (np.random.RandomState, np.random.Generator, random.Random)
# The physics has a module of its own, and the rest holds no state of a simulation.
_NOT_ENTERED = (
    *("mujoco.", "dm_control.mujoco.", "dm_control.mjcf.", "dm_control._render.", "dm_env.specs."),
    *("logging.", "threading.", "_thread.", "weakref.", "pathlib.", "torch.", "torchrl.", "numpy."),
)
# Options that dm_control was given. They belong to the env that loads a state, not to the state.
_OPTIONS = frozenset(
    (
        *("_step_limit", "_time_limit", "_n_sub_steps", "_flat_observation", "_visualize_reward"),
        *("_raise_exception_on_physics_error", "_max_reset_attempts", "_noise_std"),
    )
)
_NOT_PLAIN: Any = object()


def walk(env: Any) -> Iterator[tuple[str, Any, dict[Any, Any]]]:
    """Yield the path of every object within ``env``, the object, and its plain attributes, encoded."""
    queue, seen = deque([("env", env)]), {}
    while queue:
        path, obj = queue.popleft()
        while is_pixel_wrapper(obj):  # it has no state, so a state moves between envs with and without pixels
            obj = obj._env
        if id(obj) in seen:
            continue
        seen[id(obj)] = obj
        plain = {}
        for name, value in _members(obj).items():
            if (code := _encoded(value)) is not _NOT_PLAIN:
                plain[name] = code
            elif _is_entered(value):
                queue.append((f"{path}.{name}", value))
        yield path, obj, plain


def streams(env: Any) -> dict[str, Any]:
    """The random number generators within ``env`` by path, nearest first."""
    return {path: obj for path, obj, _ in walk(env) if isinstance(obj, STREAMS)}


def capture(env: Any) -> dict[str, Any]:
    saved = {}
    for path, obj, plain in walk(env):
        if isinstance(obj, STREAMS):
            saved[path] = {"stream": stream_state(obj)}
        elif values := [[name, code] for name, code in plain.items() if name not in _OPTIONS]:
            saved[path] = {"values": values}
    return saved


def prepare_restore(env: Any, saved: dict[str, Any], strict: bool = True) -> Callable[[], None]:
    """Check that ``saved`` fits ``env``, and return the function that writes it."""
    objects = {path: obj for path, obj, _ in walk(env)}
    writes = []
    for path, entry in saved.items():
        obj = objects.get(path)
        if obj is not None and isinstance(obj, STREAMS) == ("stream" in entry):
            values = [(name, code, decode(code)) for name, code in entry.get("values", ())]
            writes.append((obj, entry.get("stream"), values))
        elif strict:
            raise ValueError(f"this env has nothing like its {path}")

    def write() -> None:
        for obj, stream, values in writes:
            if stream is not None:
                set_stream_state(obj, stream)
            members = _members(obj)
            for name, code, value in values:
                # Equal values stay, for they may be views of the physics. So do callbacks and other objects.
                if (now := _encoded(members[name]) if name in members else ()) is not _NOT_PLAIN and now != code:
                    _assign(obj, name, members.get(name), value)

    return write


def has_random_maze(env: Any) -> bool:
    """labmaze draws its mazes from a generator in C++, which can be neither read nor seeded again."""
    return "labmaze" in sys.modules and any(is_a(obj, "labmaze", "RandomMaze") for _, obj, _ in walk(env))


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
        return encode(stream.get_state(legacy=False))
    return encode(stream.getstate() if isinstance(stream, random.Random) else stream.bit_generator.state)


def set_stream_state(stream: Any, code: Any) -> None:
    if isinstance(stream, np.random.RandomState):
        stream.set_state(decode(code))
    elif isinstance(stream, random.Random):
        stream.setstate(decode(code))
    else:
        stream.bit_generator.state = decode(code)


def _encoded(value: Any) -> Any:
    try:
        return encode(value)
    except (NotPlainError, RecursionError):
        return _NOT_PLAIN


def _members(obj: Any) -> dict[Any, Any]:
    if isinstance(obj, STREAMS):
        return {}
    if isinstance(obj, dict):
        return {key: value for key, value in obj.items() if type(key) in (str, int)}
    return dict(enumerate(obj)) if isinstance(obj, list | tuple | deque) else attributes(obj)


def _is_entered(value: Any) -> bool:
    cls = type(value)
    if issubclass(cls, STREAMS):
        return True
    if issubclass(cls, type | ModuleType) or any(
        f"{base.__module__}.".startswith(_NOT_ENTERED) for base in cls.__mro__
    ):
        return False
    return not callable(value) or cls.__module__ not in ("builtins", "functools")


def _assign(obj: Any, name: Any, current: Any, value: Any) -> None:
    if type(current) is type(value) and isinstance(current, list | deque | dict | set):
        current.clear()  # in place, for others may hold the same container
        current.extend(value) if isinstance(current, list | deque) else current.update(value)
    elif isinstance(obj, dict) or (isinstance(obj, list | deque) and name < len(obj)):
        obj[name] = value
    elif not isinstance(obj, list | deque | tuple):
        object.__setattr__(obj, name, value)
