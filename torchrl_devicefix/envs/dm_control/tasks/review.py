"""Whether dm_control's code is the one that the formulas were written from, with no patch on it.

The swap's own gate is declared when torchrl is imported, and dm_control must not be imported that early. After reading
a new version of that code, take the digests to record from ``Watch.digest``.
"""

from __future__ import annotations

import functools
import hashlib
import importlib
import importlib.util
import sys
from operator import attrgetter
from typing import Any

from torchrl_devicefix.envs.dm_control.tasks.formulas import Arrays, Formulas
from torchrl_devicefix.swap.review import fingerprint

FLAT_KEY = "observations"
_SUITE = "dm_control.suite"
_REVIEWED_STEP = "c78e9bafb750817a"
_REVIEWED_SETTLING = "d9003e8fe49eac7e"
_PHYSICS_STEP = ("step", "_step_with_up_to_date_position_velocity", "check_invalid_state", "set_control")
_PHYSICS_READS = ("control", "position", "velocity")
_TASK_STEP = ("after_step", "get_termination", "get_observation", "get_reward")
_NOT_AT_A_STEP = ("__init__", "initialize_episode", "_reload_from_data")


class Watch:
    """Attributes of classes and modules, by dotted name, and the digest that their source must have."""

    def __init__(self, reviewed: str, *groups: tuple[Any, tuple[str, ...]]) -> None:
        self._reviewed, self._groups = reviewed, groups
        self.methods = frozenset(name for holder, names in groups if isinstance(holder, type) for name in names)
        self._review()

    def holds(self) -> bool:
        try:
            for read, holder, seen in self._seen:
                if read(holder) != seen:
                    return self._review()
        except AttributeError:  # it was part of a patch that is gone
            return self._review()
        return self._verdict

    def _review(self) -> bool:
        found = [(holder, {name: _digest(holder, name) for name in names}) for holder, names in self._groups]
        present = [(holder, {name: text for name, text in digests.items() if text}) for holder, digests in found]
        reads = [(attrgetter(*digests), holder) for holder, digests in present if digests]
        self._seen = [(read, holder, read(holder)) for read, holder in reads]
        self.digest = hashlib.sha256(repr([digests for _, digests in present]).encode()).hexdigest()[:16]
        self._verdict = self.digest == self._reviewed
        return self._verdict


def is_suite_task(simulator: Any) -> bool:
    """Whether this is one of dm_control's own environments, with no wrapper around it."""
    task_module = type(getattr(simulator, "task", None)).__module__
    return type(simulator).__module__ == "dm_control.rl.control" and task_module.startswith(f"{_SUITE}.")


@functools.cache
def step_watch(environment: type, physics: type, task: type) -> Watch:
    """The code that takes an action to MuJoCo."""
    return Watch(_REVIEWED_STEP, (environment, ("step",)), (physics, _PHYSICS_STEP), (task, ("before_step",)))


@functools.cache
def settling_watch(environment: type, physics: type, task: type) -> Watch:
    """The code of a reset that does nothing but draw a pose and then let it come to rest, as the cheetah's does."""
    resets = (environment, ("reset",)), (physics, ("reset_context", "reset", "forward"))
    return Watch(_REVIEWED_SETTLING, *resets, (task, ("initialize_episode",)))


@functools.cache
def task_watch(physics: type, task: type) -> Watch | None:
    """The code that the formulas for these classes stand in for, if there are any."""
    domain, formulas = sys.modules.get(task.__module__), _formulas_for(task)
    if formulas is None or physics is not getattr(domain, "Physics", None):
        return None
    return Watch(
        formulas.reviewed,
        (physics, _methods(physics, _PHYSICS_READS)),
        (task, _methods(task, _TASK_STEP)),
        (domain, ("rewards.tolerance", "rewards._sigmoids", "control.flatten_observation", *formulas.helpers)),
    )


@functools.cache
def formula_watches(environment: type, physics: type, task: type) -> tuple[Watch, ...]:
    """All that a step by formulas stands in for. Empty if there are no formulas."""
    watch = task_watch(physics, task)
    return () if watch is None else (step_watch(environment, physics, task), watch)


def make_formulas(task: type, arrays: Arrays) -> Formulas | None:
    formulas = _formulas_for(task)
    try:
        return None if formulas is None else formulas.variant(arrays)(arrays, sys.modules[task.__module__])
    except (KeyError, IndexError):  # a model of the user's own, with other parts
        return None


def _formulas_for(task: type) -> type[Formulas] | None:
    package, _, domain = task.__module__.rpartition(".")
    if package != _SUITE or importlib.util.find_spec(ours := f"{__package__}.{domain}") is None:
        return None
    return getattr(importlib.import_module(ours), task.__name__, None)


def _methods(cls: type, inherited: tuple[str, ...]) -> tuple[str, ...]:
    own = {name for name, value in vars(cls).items() if callable(value)}
    return tuple(sorted({*inherited, *own}.difference(_NOT_AT_A_STEP)))


def _digest(holder: Any, name: str) -> str | None:
    """Of the source of an attribute, or ``None`` if there is no such attribute."""
    path, _, last = name.rpartition(".")
    try:
        attrgetter(name)(holder)
        found = fingerprint(attrgetter(path)(holder) if path else holder, last)
    except AttributeError:
        return None
    except TypeError:  # a patch that is no function
        return "patched"
    return "patched" if found is None else found.digest
