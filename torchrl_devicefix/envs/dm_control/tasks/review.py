"""Whether dm_control's code is the one that the formulas were written from, with no patch on it.

The swap's own gate is declared when torchrl is imported, and dm_control must not be imported that early.
"""

from __future__ import annotations

import functools
import hashlib
import importlib
import importlib.util
import sys
from operator import attrgetter
from typing import Any

from torchrl_devicefix.envs.dm_control.tasks.formulas import Formulas
from torchrl_devicefix.swap.review import fingerprint

FLAT_KEY = "observations"
_SUITE = "dm_control.suite."
_REVIEWED_STEP = "5571fa9725e7febc"
_REVIEWED_SETTLING = "5396a1c23ad70ea7"
_PHYSICS_STEP = ("step", "_step_with_up_to_date_position_velocity", "check_invalid_state", "set_control")
_PHYSICS_READS = ("control", "position", "velocity")
_TASK_STEP = ("after_step", "get_termination", "get_observation", "get_reward")
_NOT_AT_A_STEP = ("__init__", "initialize_episode", "_reload_from_data")


class Watch:
    """Attributes of classes and modules, and the digest that their source must have."""

    def __init__(self, reviewed: str, *groups: tuple[Any, tuple[str, ...]]) -> None:
        self._reviewed, self._groups = reviewed, groups
        self.names = frozenset(name for holder, names in groups if isinstance(holder, type) for name in names)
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
        present = [(holder, [name for name in names if hasattr(holder, name)]) for holder, names in self._groups]
        reads = [(attrgetter(*names), holder) for holder, names in present if names]
        self._seen = [(read, holder, read(holder)) for read, holder in reads]
        prints = [
            (name, getattr(fingerprint(holder, name), "digest", "")) for holder, names in present for name in names
        ]
        self.digest = hashlib.sha256(repr(prints).encode()).hexdigest()[:16]
        self._verdict = self.digest == self._reviewed
        return self._verdict


def is_suite_task(simulator: Any) -> bool:
    """Whether this is one of dm_control's own environments, with no wrapper around it."""
    task_module = type(getattr(simulator, "task", None)).__module__
    return type(simulator).__module__ == "dm_control.rl.control" and task_module.startswith(_SUITE)


@functools.cache
def step_watch(environment: type, physics: type, task: type) -> Watch:
    """The code that takes an action to MuJoCo."""
    return Watch(_REVIEWED_STEP, (environment, ("step",)), (physics, _PHYSICS_STEP), (task, ("before_step",)))


@functools.cache
def settling_watch(environment: type, physics: type, task: type) -> Watch:
    """The code of a reset that does nothing but draw a pose and then let it come to rest, as the cheetah's does."""
    return Watch(
        _REVIEWED_SETTLING,
        (environment, ("reset",)),
        (physics, ("reset_context", "reset", "forward")),
        (task, ("initialize_episode",)),
    )


@functools.cache
def formulas_of(physics: type, task: type) -> tuple[type[Formulas], Watch] | None:
    """The formulas for these classes, if there are any, and the code that they stand in for."""
    ours = f"{__package__}.{task.__module__.removeprefix(_SUITE)}"
    domain = sys.modules.get(task.__module__)
    if physics is not getattr(domain, "Physics", None) or importlib.util.find_spec(ours) is None:
        return None
    formulas = getattr(importlib.import_module(ours), task.__name__, None)
    if formulas is None:
        return None
    watch = Watch(
        formulas.reviewed,
        (physics, _methods(physics, _PHYSICS_READS)),
        (task, _methods(task, _TASK_STEP)),
        (sys.modules["dm_control.utils.rewards"], ("tolerance", "_sigmoids")),
        (sys.modules["dm_control.rl.control"], ("flatten_observation",)),
        *([(domain, formulas.helpers)] if formulas.helpers else []),
    )
    return formulas, watch


def _methods(cls: type, inherited: tuple[str, ...]) -> tuple[str, ...]:
    own = {name for name, value in vars(cls).items() if callable(value)}
    return tuple(sorted({*inherited, *own}.difference(_NOT_AT_A_STEP)))
