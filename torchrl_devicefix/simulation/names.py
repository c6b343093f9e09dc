"""What an env's code reaches by name, such as a constant tile of its module. A copy would not be the same object."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from torchrl_devicefix.simulation import libraries
from torchrl_devicefix.simulation.kinds import SIMPLE, Kind, process_streams, traits_of
from torchrl_devicefix.state.classes import module_of
from torchrl_devicefix.state.codec import is_namedtuple

# A module, one of its variables, and the positions or attributes that lead on from there.
Name = tuple[Any, ...]
_DEPTH, _MOST_ITEMS = 3, 256


class Names:
    """Those that the modules of an env's classes had when it was set up. They keep nothing alive."""

    def __init__(self, classes: Iterable[type]) -> None:
        own = {module_of(cls) for cls in classes if not libraries.is_library(cls)} & sys.modules.keys()
        imports = (value for name in own for value in vars(sys.modules[name]).values() if type(value) is ModuleType)
        self._modules = own | {module.__name__ for module in imports if not libraries.is_of_a_library(module.__name__)}
        self._ids = {name: id(value) for name, value in self._bound()}

    def read(self) -> dict[Name, Any]:
        """Those that still mean the same object, and NumPy's own."""
        found = _of_numpy() | {("streams", name): own for name, own in process_streams().items()}
        return found | {name: value for name, value in self._bound() if self._ids.get(name) == id(value)}

    def _bound(self) -> Iterator[tuple[Name, Any]]:
        for module in sorted(self._modules & sys.modules.keys()):
            variables = dict(vars(sys.modules[module]))
            yield from _within((module.replace("__mp_main__", "__main__"),), variables.items(), module)


def _within(name: Name, members: Iterable[tuple[Any, Any]], module: str) -> Iterator[tuple[Name, Any]]:
    for key, value in members:
        if (cls := type(value)) in SIMPLE or (type(key) is str and key.startswith("__")):
            continue
        if cls is FunctionType:  # none that is imported, so that a record cannot choose a library's code
            yield from [((*name, key), value)] if value.__module__ == module else ()
        elif cls is object or traits_of(cls).kind is Kind.OBJECT or is_namedtuple(cls):
            yield (*name, key), value
        elif len(name) < _DEPTH and cls in (list, tuple, dict) and len(value) <= _MOST_ITEMS:
            yield from _within((*name, key), enumerate(value.values() if cls is dict else value), module)
        elif len(name) == 1 and issubclass(cls, type) and module_of(value) == module:
            attributes = ((key, own) for key, own in vars(value).items() if not hasattr(type(own), "__get__"))
            yield from _within((*name, key), attributes, module)


@functools.cache
def _of_numpy() -> dict[Name, Any]:
    return {("numpy", "random"): np.random} | {
        ("numpy", name): value
        for name, value in vars(np).items()
        if isinstance(value, np.ufunc) or (isinstance(value, type) and issubclass(value, np.number | np.bool_))
    }
