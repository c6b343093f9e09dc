"""dm_env allows any nest of dicts, lists and tuples. torchrl needs dicts with string keys, and one reward."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np


def as_dicts(nest: Any, convert: Callable[[Any], Any]) -> Any:
    """Convert the leaves of a nest. The items of a list or tuple get the keys "0", "1" and so on."""
    branches = _branches(nest)
    return convert(nest) if branches is None else {key: as_dicts(item, convert) for key, item in branches.items()}


def observation_entries(observation: Any) -> Any:
    """Name the parts of an observation, or of its spec, as torchrl does."""
    if not isinstance(observation, Mapping):
        return observation if hasattr(observation, "_fields") else {"observation": observation}
    if "state" in observation and "observation" not in observation:
        return {("observation" if key == "state" else key): value for key, value in observation.items()}
    return observation


def action_entries(spec: Any) -> Any:
    """A list of actions, one for each player, goes under "action". Named actions keep their names."""
    return {"action": spec} if isinstance(spec, list | tuple) and not hasattr(spec, "_fields") else spec


def is_nest(value: Any) -> bool:
    return isinstance(value, Mapping | list | tuple)


def leaves(nest: Any) -> list[Any]:
    branches = _branches(nest)
    return [nest] if branches is None else list(itertools.chain.from_iterable(map(leaves, branches.values())))


def follow_spec(spec: Any, value: Any) -> Any:
    """Like ``as_dicts`` for a value, which may hold a list where its spec has an array. Arrays are copied."""
    branches = _branches(spec)
    if branches is None:
        return value.copy() if isinstance(value, np.ndarray) else value
    return {key: follow_spec(branches.get(key), item) for key, item in (_branches(value) or {}).items()}


def native_value(spec: Any, value: Any) -> Any:
    """Give arrays in dicts the structure, shapes and dtypes of the simulator's spec."""
    branches = _branches(spec)
    if branches is None:
        value = np.asarray(value, spec.dtype)
        return value.reshape(spec.shape) if value.size == np.prod(spec.shape) else value
    if not isinstance(value, Mapping):  # torchrl passes a lone action without its keys
        value = dict.fromkeys(branches, value)
    parts = [native_value(part, value[key]) for key, part in branches.items()]
    if isinstance(spec, Mapping):
        return dict(zip(spec, parts, strict=True))
    return type(spec)(*parts) if hasattr(spec, "_fields") else type(spec)(parts)


def _branches(nest: Any) -> dict[str, Any] | None:
    if isinstance(nest, Mapping):
        return {str(key): item for key, item in nest.items()}
    if isinstance(nest, list | tuple):
        return {str(key): item for key, item in zip(getattr(nest, "_fields", range(len(nest))), nest, strict=True)}
    return None
