"""The list of fixes. It is read before torch is imported, so it names modules instead of importing them."""

from __future__ import annotations

import difflib
import functools
import importlib
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass

PACKAGE = "torchrl_devicefix"
# Each of these packages lists its fixes as FIXES in an __init__.py that imports no torch.
AREAS = (
    "trainers.recorder",
    "objectives",
    "envs.llm",
    "envs.dm_control",
    "envs.transforms",
    "envs",
    "modules",
    "collectors",
    "trainers",
    "cluster",
    "rllib",
)


@dataclass(frozen=True)
class Fix:
    """One repair, switched on and off as a whole.

    Attributes:
        name: ``group.thing``. Users select fixes by this name or by the group.
        reason: One line that says what goes wrong without the fix.
        source: The module that defines the overrides, relative to this package. ``None`` if there are none.
        after: The upstream module whose import brings the fix in.
        during_import: Makes a context manager that is held while ``after`` is being imported.
        not_needed: Says why the installed upstream does without the fix, or returns ``None``.
        carrier: It takes the other fixes to workers, so ``patch(only=...)`` selects it along with any of them.
    """

    name: str
    reason: str
    source: str | None
    after: str
    during_import: Callable[[], AbstractContextManager[object]] | None = None
    not_needed: Callable[[], str | None] | None = None
    carrier: bool = False

    @property
    def group(self) -> str:
        return self.name.partition(".")[0]


def area_fixes(area: str) -> tuple[Fix, ...]:
    return tuple(importlib.import_module(f"{PACKAGE}.{area}").FIXES)


@functools.cache
def all_fixes() -> dict[str, Fix]:
    return {fix.name: fix for area in AREAS for fix in area_fixes(area)}


def expand(names: str | Iterable[str]) -> frozenset[str]:
    """Turn names of fixes and of groups into names of fixes."""
    fixes = all_fixes().values()
    chosen: set[str] = set()
    for name in [names] if isinstance(names, str) else names:
        if not isinstance(name, str):
            raise TypeError(f"Fixes are selected by name, such as 'recorder', but got {name!r}.")
        matches = [fix.name for fix in fixes if name in (fix.name, fix.group)]
        if not matches:
            raise ValueError(_unknown_name_message(name))
        chosen.update(matches)
    return frozenset(chosen)


def _unknown_name_message(name: str) -> str:
    groups = sorted({fix.group for fix in all_fixes().values()})
    known = [*groups, *all_fixes()]
    near = difflib.get_close_matches(name.lower(), known, n=4)
    near += [other for other in known if name and name.lower() in other and other not in near]
    hint = f"Did you mean {', '.join(map(repr, near))}?" if near else f"The groups are {', '.join(groups)}."
    return f"There is no fix named {name!r}. {hint} `torchrl-devicefix status` lists every fix."
