"""Which objects a load can make anew. It calls no constructor, and a record chooses no code."""

from __future__ import annotations

import sys
from collections import deque
from types import FunctionType
from typing import Any

from torchrl_devicefix.simulation import libraries
from torchrl_devicefix.simulation.kinds import Kind, is_stream_class, traits_of
from torchrl_devicefix.simulation.members import WITH_NAMES
from torchrl_devicefix.state.classes import imported, module_of, shadows_a_method
from torchrl_devicefix.state.codec import is_namedtuple

_OF_THE_STANDARD_LIBRARY = ("collections", "builtins", "types")
_WITH_MEMBERS = (Kind.OBJECT, Kind.DECLARED, Kind.MAPPING, Kind.SEQUENCE, Kind.FROZEN)


def can_be_made(cls: type) -> bool:
    """A finaliser would run code on the record's values, and the standard library's objects stand for resources."""
    if hasattr(cls, "__del__") or not (cls in (list, tuple) or traits_of(cls).kind in _WITH_MEMBERS):
        return False
    package = module_of(cls).partition(".")[0]
    is_standard = package in sys.stdlib_module_names and package != "__main__"
    return (
        not is_standard
        or package in _OF_THE_STANDARD_LIBRARY
        or is_namedtuple(cls)
        or cls is imported("argparse", "Namespace")
    )


def can_be_named(cls: type) -> bool:
    """As a value, such as the factory of a defaultdict."""
    return cls in (int, float, str, bool) or can_be_made(cls)


def is_method_of(owner: Any, name: str) -> bool:
    found = next((vars(base)[name] for base in type(owner).__mro__ if name in vars(base)), None)
    is_harmless = is_stream_class(type(owner)) or isinstance(owner, dict | list | set | deque)
    if name.startswith("__"):
        return is_harmless and name in ("__getitem__", "__contains__") and found is not None
    return isinstance(found, FunctionType) or (is_harmless and callable(found))


def replaces_a_method(obj: Any, kind: Kind, name: Any, value: Any) -> bool:
    """Data may hide a method, as PettingZoo's ``state`` does, but a record puts no code in the place of one."""
    is_data = type(name) is str and not name.startswith("__") and not callable(value)
    return kind in WITH_NAMES and not is_data and shadows_a_method(obj if kind is Kind.CLASS else type(obj), name)


def blank(cls: Any, maxlen: int | None = None) -> Any:
    if (arguments := libraries.blank_arguments(cls)) is not None:
        return cls(*arguments)
    base = next(
        own
        for own in (*cls.__mro__,)
        if module_of(own) in _OF_THE_STANDARD_LIBRARY and not isinstance(vars(own).get("__new__"), staticmethod | None)
    )
    obj = base.__new__(cls)
    if isinstance(obj, deque):
        deque.__init__(obj, (), maxlen)
    if (module := imported("torch.nn", "Module")) is not None and issubclass(cls, module):
        module.__init__(obj)  # for its tables of hooks, which are not saved
    return obj
