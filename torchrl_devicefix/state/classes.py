"""Classes by name. A record names only classes that are already imported, and nothing is imported for it."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

ClassName = tuple[str, str]


def module_of(cls: type) -> str:
    return str(getattr(cls, "__module__", ""))  # SWIG's classes have none


def class_name(cls: type) -> ClassName:
    return module_of(cls).replace("__mp_main__", "__main__"), cls.__qualname__  # a spawned worker's script


def imported(module: str, name: str) -> Any:
    """An attribute of a module that need not be installed, or ``None``. No lazy loader of the module's runs."""
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found


def is_a(obj: Any, module: str, name: str) -> bool:
    """``isinstance`` for a class of a module that need not be imported. It runs none of the object's code."""
    cls = imported(module, name)
    return isinstance(cls, type) and issubclass(type(obj), cls)


def find_class(name: Any, fits: Callable[[type], bool], base: type = object) -> Any:
    """The class of this name that ``fits``, or ``None``. Of those that a function has defined, the newest."""
    module, qualified = name
    if isinstance(found := imported(module, qualified), type) and fits(found):
        return found
    pending, seen = [base], set()
    while pending:
        if id(cls := pending.pop()) not in seen:
            if cls.__qualname__ == qualified and class_name(cls)[0] == module and fits(cls):
                return cls
            seen.add(id(cls))
            pending += type.__subclasses__(cls)
    return None


def shadows_a_method(cls: type, name: Any) -> bool:
    """Whether an attribute of this name would hide code of the class from its instance."""
    found = next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), None)
    return type(name) is not str or callable(found) or isinstance(found, classmethod) or name == "__dict__"
