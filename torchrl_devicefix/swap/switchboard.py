"""Which fixes are wanted, and bringing upstream into line with that."""

from __future__ import annotations

import importlib
import os
import sys
import warnings
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Literal, NamedTuple

from torchrl_devicefix.swap import effects, review
from torchrl_devicefix.swap.catalogue import PACKAGE, Fix, all_fixes, call_hook, expand
from torchrl_devicefix.swap.gate import last_declined, stand_ins_of
from torchrl_devicefix.swap.import_watch import ImportWatch
from torchrl_devicefix.swap.inheritance import repeat_in_workers
from torchrl_devicefix.swap.overrides import overrides_of

State = Literal["active", "waiting", "off", "skipped", "not needed"]


class SkippedFixWarning(UserWarning):
    """A fix was left out because it does not fit the installed upstream."""


class FixStatus(NamedTuple):
    """One fix, as ``status`` reports it. ``detail`` explains its state, or why a fast path last declined.

    ``changed_results`` is true once the fix has made a result of this process, or of a worker, differ from stock's. It
    stays false where the fix has only prevented an error or added speed.
    """

    name: str
    state: State
    reason: str
    detail: str
    changed_results: bool = False


_selected: frozenset[str] = frozenset()
_verdicts: dict[str, tuple[State, str]] = {}
_warned: set[str] = set()


def patch(only: str | Iterable[str] | None = None, skip: str | Iterable[str] | None = None) -> None:
    """Switch on exactly the chosen fixes, and switch the others off.

    Args:
        only: Names of fixes or of groups. By default, all. Those that carry fixes to cluster workers come along.
        skip: Names of fixes or of groups to leave out.

    Raises:
        ValueError: A name is unknown. Nothing has changed then.
    """
    wanted = set(all_fixes() if only is None else expand(only))
    if wanted:
        wanted.update(fix.name for fix in all_fixes().values() if fix.carrier)
    select(wanted if skip is None else wanted - expand(skip))


def unpatch() -> None:
    """Put upstream's own methods back. The drop-in subclasses keep their fixes."""
    patch(only=())


def status() -> list[FixStatus]:
    """Report every fix. One is ``waiting`` until its upstream module is imported, which this never does."""
    rows, acted = [], effects.fixes_that_changed_results()
    for fix in all_fixes().values():
        state, detail = _state(fix)
        rows.append(FixStatus(fix.name, state, fix.reason, detail, fix.name in acted))
    return rows


def selection() -> list[str]:
    """The names that make ``select`` repeat this process's choice."""
    return sorted(_selected)


def selected() -> frozenset[str]:
    return _selected


def select(names: Iterable[str]) -> None:
    """Switch on these fixes and no others."""
    global _selected
    _selected = expand(names)
    _verdicts.clear()
    last_declined.clear()
    _watch.report()


def start() -> None:
    """What importing the package does."""
    if _watch in sys.meta_path:
        return
    sys.meta_path.insert(0, _watch)
    repeat_in_workers(select, lambda: (selection(),))
    effects.follow_workers()
    if os.environ.get("TORCHRL_DEVICEFIX", "").strip().lower() not in ("0", "false", "no", "off"):
        patch()


def _state(fix: Fix) -> tuple[State, str]:
    if fix.name not in _selected:
        return "off", ""
    if fix.name not in _verdicts:
        why = call_hook(fix.not_needed)
        return ("not needed", why) if why else ("waiting", f"{fix.after} is not imported yet")
    if _verdicts[fix.name][0] == "active":
        for stand_in in stand_ins_of[fix.name]:
            for name in stand_in.replaced(stand_in.target):
                return "skipped", review.stepped_aside(review.label(stand_in.target, name))
        if fix.name in last_declined:
            return "active", f"it last stepped aside because {last_declined[fix.name]}"
    return _verdicts[fix.name]


def _is_due(fix: Fix) -> bool:
    """A fix is examined once its upstream is there, if it is selected or a drop-in subclass carries it."""
    in_use = fix.name in _selected or f"{PACKAGE}.{fix.source}" in sys.modules
    return in_use and fix.name not in _verdicts and sys.modules.get(fix.after) is not None


def _settle() -> None:
    # Examining one fix may import the upstream module that another is waiting for.
    while due := [fix for fix in all_fixes().values() if _is_due(fix)]:
        for fix in due:
            _verdicts[fix.name] = _examine(fix)
    for name, (state, _) in list(_verdicts.items()):
        for override in overrides_of[name]:
            override.usable = state == "active"
            override.switch(override.usable and name in _selected)
        for stand_in in stand_ins_of[name]:
            stand_in.verdicts.clear()


def _examine(fix: Fix) -> tuple[State, str]:
    if problem := review.untested_version(fix):
        _warn_once(f"torchrl_devicefix leaves torchrl as it is: {problem}.")
        return "skipped", problem
    try:
        if why := call_hook(fix.not_needed):
            return "not needed", why
        importlib.import_module(f"{PACKAGE}.{fix.source}")
        problem = review.mismatch(fix)
    except Exception as error:  # whatever upstream has become, the user's import goes on
        problem = f"it failed to load with {type(error).__name__}: {error}"
    if problem:
        _warn_once(f"torchrl_devicefix skips the fix {fix.name!r}: {problem}.")
        return "skipped", problem
    return "active", ""


def _warn_once(message: str) -> None:
    if message in _warned:
        return
    _warned.add(message)
    try:
        warnings.warn(message, SkippedFixWarning, stacklevel=2)
    except SkippedFixWarning:  # under -W error
        print(message, file=sys.stderr)


def _around_import(module: str) -> ExitStack:
    stack = ExitStack()
    for fix in all_fixes().values():
        if fix.during_import and fix.after == module and fix.name in _selected:
            stack.enter_context(call_hook(fix.during_import))
    return stack


_watch = ImportWatch(("torchrl", "ray.rllib", "ale_py", "dm_control.mujoco", PACKAGE), _around_import, _settle)
