"""Numbers, arrays and containers of them as JSON, exactly. Decoding imports nothing and runs no foreign code."""

from __future__ import annotations

import base64
import enum
import sys
from collections import OrderedDict, defaultdict, deque
from typing import Any

import numpy as np

from torchrl_devicefix.envs.dm_control.layers import attributes

_COLLECTIONS: dict[str, type] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, type] = {"dict": dict, "OrderedDict": OrderedDict, "defaultdict": defaultdict}
# A delayed observation of a composer environment, on its way to the agent.
_IN_FLIGHT = ["dm_control.composer.observation.obs_buffer", "InFlightObservation"]


class NotPlainError(TypeError):
    """The value holds something other than data."""


def encode(value: Any) -> Any:
    cls = type(value)
    if value is None or cls in (bool, int, float, str):
        return value
    if (cls is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufc":
        shape = list(value.shape) if cls is np.ndarray else None
        return ["numpy", value.dtype.str, shape, base64.b64encode(value.tobytes()).decode()]
    if cls in _COLLECTIONS.values():
        return [cls.__name__, [encode(item) for item in value]]
    if cls in _MAPPINGS.values():
        return [cls.__name__, [[encode(key), encode(item)] for key, item in value.items()]]
    if cls is deque:
        return ["deque", [encode(item) for item in value], value.maxlen]
    name = [cls.__module__, cls.__qualname__]
    if name == _IN_FLIGHT:
        return ["in flight", encode(attributes(value))]
    if isinstance(value, enum.Enum) and _find_class(name) is cls:
        return ["enum", name, encode(value.value)]
    if isinstance(value, tuple) and hasattr(cls, "_fields") and _find_class(name) is cls:
        return ["namedtuple", name, [encode(item) for item in value]]
    raise NotPlainError(cls.__name__)


def decode(code: Any) -> Any:
    match code:
        case ["numpy", dtype, shape, text]:
            flat = np.frombuffer(base64.b64decode(text), dtype)
            return flat[0] if shape is None else flat.reshape(shape).copy()
        case [kind, items] if kind in _COLLECTIONS:
            return _COLLECTIONS[kind](map(decode, items))
        case [kind, items] if kind in _MAPPINGS:
            mapping = _MAPPINGS[kind]()
            mapping.update((decode(key), decode(item)) for key, item in items)
            return mapping
        case ["deque", items, maxlen]:
            return deque(map(decode, items), maxlen)
        case ["in flight", fields]:
            observation = object.__new__(_find_class(_IN_FLIGHT))
            for name, item in decode(fields).items():
                setattr(observation, name, item)
            return observation
        case ["enum", name, member] if issubclass(cls := _find_class(name), enum.Enum):
            return cls(decode(member))
        case ["namedtuple", name, items] if issubclass(cls := _find_class(name), tuple):
            return tuple.__new__(cls, map(decode, items))
        case list():
            raise ValueError(f"it holds a value of a type that is not imported here: {code[:2]}")
    return code


def _find_class(name: list[str]) -> Any:
    found = getattr(sys.modules.get(name[0]), name[1], None)
    return found if isinstance(found, type) else object
