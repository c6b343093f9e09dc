"""What a simulation's own code can change as it steps and resets. Any other change is the script's doing."""

from __future__ import annotations

import dis
import functools
import inspect
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType
from typing import Any

_ENTRY_POINTS = ("step", "reset", "render")
# Their envs change a model in every reset or not at all, so that watching a reset shows it.
_LIBRARIES = ("gymnasium.", "gym.", "dm_control.")


class RunCode:
    """The methods that ``step``, ``reset`` and ``render`` can reach on these objects, found by name.

    Attributes:
        assigned: The attributes that they bind, on any object.
        mentioned: The names that those of the user's own classes use in any way.
    """

    def __init__(self, objects: Iterable[tuple[str, Any, Any]]) -> None:
        self._classes = {path: type(obj) for path, obj, _ in objects}
        self._assigned_by, self.mentioned = _survey(frozenset(self._classes.values()))
        self.assigned = set().union(*self._assigned_by.values())

    def assigned_by(self, path: str) -> set[str]:
        """The attributes that the methods of one object bind."""
        return set().union(*(self._assigned_by.get(base, ()) for base in self._classes[path].__mro__))

    def may_bind(self, path: str, name: Any) -> bool:
        return name in self.assigned or issubclass(self._classes.get(path, dict), dict | list | tuple)


@functools.lru_cache(maxsize=64)
def _survey(classes: frozenset[type]) -> tuple[dict[type, set[str]], set[str]]:
    bases = {base for cls in classes for base in cls.__mro__}
    assigned: dict[type, set[str]] = {base: set() for base in (*bases, FunctionType)}
    mentioned: set[str] = set()
    seen: set[tuple[type, FunctionType]] = set()
    queue = [(base, vars(base).get(name)) for base in bases for name in _ENTRY_POINTS]
    while queue:
        base, entry = queue.pop()
        function = _function_in(entry)
        if function is None or (base, function) in seen:
            continue
        seen.add((base, function))
        for code in _with_inner(function.__code__):
            assigned[base].update(op.argval for op in dis.get_instructions(code) if op.opname == "STORE_ATTR")
            if not f"{function.__module__}.".startswith(_LIBRARIES):
                mentioned.update(code.co_names, (value for value in code.co_consts if isinstance(value, str)))
            for name in {*code.co_names, "__call__"} - {"__init__"}:
                queue += [(other, vars(other)[name]) for other in bases if name in vars(other)]
                helper = function.__globals__.get(name)
                if isinstance(helper, FunctionType) and helper.__globals__ is function.__globals__:
                    queue.append((FunctionType, helper))
    return assigned, mentioned


def _function_in(entry: Any) -> FunctionType | None:
    if isinstance(entry, property):
        entry = entry.fget
    if isinstance(entry, FunctionType | staticmethod | classmethod):
        entry = inspect.unwrap(entry)  # type: ignore[arg-type]
    return entry if isinstance(entry, FunctionType) else None


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for value in code.co_consts:
        if isinstance(value, CodeType):
            yield from _with_inner(value)
