"""Simulations that draw from NumPy's or Python's global stream. Such a stream is a part of their state."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from torchrl_devicefix.state.guards import guard_attributes
from torchrl_devicefix.state.transaction import on_failure

LIBRARIES = ("numpy", "python")
_DRAWN_FROM = "_global_streams_drawn_from"


@contextlib.contextmanager
def watching(env: object) -> Iterator[None]:
    """Note on the env which of the streams the block draws from."""
    before = _positions()
    yield
    note(env, (name for name, old, new in zip(LIBRARIES, before, _positions(), strict=True) if old != new))


def note(env: object, libraries: Iterable[str]) -> None:
    if drawn_from := {*vars(env).get(_DRAWN_FROM, ()), *libraries}:
        vars(env)[_DRAWN_FROM] = tuple(sorted(drawn_from))


def read(env: object) -> dict[str, Any]:
    return _states(vars(env).get(_DRAWN_FROM, ()))


def write(env: object, states: Mapping[str, Any]) -> None:
    guard_attributes(env, _DRAWN_FROM)
    on_failure(_set, _states(states))
    note(env, states)
    _set(states)


def _states(libraries: Iterable[str]) -> dict[str, Any]:
    return {name: np.random.get_state(legacy=False) if name == "numpy" else random.getstate() for name in libraries}


def _set(states: Mapping[str, Any]) -> None:
    for name, state in states.items():
        np.random.set_state(state) if name == "numpy" else random.setstate(state)


def _positions() -> tuple[Any, Any]:
    state: Any = np.random.get_state(legacy=False)
    words = [np.asarray(part).tolist() for part in state["state"].values()]
    return (words, state["has_gauss"]), random.getstate()
