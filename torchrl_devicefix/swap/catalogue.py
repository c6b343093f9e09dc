"""The declaration of a fix, and the index of all of them, which is read before torch is imported."""

from __future__ import annotations

import difflib
import functools
import json
import pkgutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

PACKAGE = "torchrl_devicefix"
VERSION = "0.3.0"
INDEX = Path(__file__).with_name("index.json")


@dataclass(frozen=True)
class Fix:
    """One repair, switched on and off as a whole. Declare it beside its overrides, with literal arguments.

    Attributes:
        name: ``group.thing``. Users select fixes by this name or by the group.
        reason: One line that says what goes wrong without the fix.
        source: The module that brings in all its overrides, relative to this package. By default, the declaring one.
        after: The upstream module whose import brings the fix in. By default, torchrl's package of the same area.
        during_import: ``module:function``, which makes a context manager that is held while ``after`` is imported.
        not_needed: ``module:function``, which says why the installed upstream does without the fix, or gives ``None``.
        carrier: It takes the other fixes to workers, so ``patch(only=...)`` selects it along with any of them.
        remedy: One line that says what happens with the fix.
    """

    name: str
    reason: str
    source: str = ""
    after: str = ""
    during_import: str = ""
    not_needed: str = ""
    carrier: bool = False
    remedy: str = ""

    @property
    def group(self) -> str:
        return self.name.partition(".")[0]


def call_hook(hook: str) -> Any:
    return pkgutil.resolve_name(f"{PACKAGE}.{hook}")() if hook else None


def name_of(fix: Fix | str) -> str:
    return fix if isinstance(fix, str) else fix.name


@functools.cache
def all_fixes() -> dict[str, Fix]:
    return {row["name"]: Fix(**row) for row in json.loads(INDEX.read_text())}


def expand(names: str | Iterable[str]) -> frozenset[str]:
    """Turn names of fixes and of groups into names of fixes."""
    fixes = all_fixes()
    chosen: set[str] = set()
    for name in [names] if isinstance(names, str) else names:
        if not isinstance(name, str):
            raise TypeError(f"Fixes are selected by name, such as 'recorder', but got {name!r}.")
        matches = [name] if name in fixes else [fix.name for fix in fixes.values() if fix.group == name]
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
