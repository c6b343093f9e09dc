"""The code of dm_control's that the formulas stand in for.

Its stand-ins are declared on first use, since dm_control must not be imported along with torchrl.
"""

from __future__ import annotations

import functools
import importlib
import importlib.util
import sys
from typing import Any

from torchrl_devicefix.envs.dm_control.tasks.formulas import Arrays, Formulas
from torchrl_devicefix.swap.gate import StandIn, Together
from torchrl_devicefix.swap.review import is_reviewed

FLAT_KEY = "observations"
_SUITE = "dm_control.suite"
_FIX = "dm_control.fast_step"
_PHYSICS_STEP = ("step", "_step_with_up_to_date_position_velocity", "check_invalid_state", "set_control")
_PHYSICS_READS = ("control", "position", "velocity")
_TASK_STEP = ("after_step", "get_termination", "get_observation", "get_reward")
_PLACES = {"rewards": "utils.rewards", "control": "rl.control"}
_NOT_AT_A_STEP = ("__init__", "initialize_episode", "_reload_from_data")


def is_suite_task(simulator: Any) -> bool:
    """Whether this is one of dm_control's own environments, with no wrapper around it."""
    task_module = type(getattr(simulator, "task", None)).__module__
    return type(simulator).__module__ == "dm_control.rl.control" and task_module.startswith(f"{_SUITE}.")


@functools.cache
def step_gate(environment: type, physics: type, task: type) -> Together:
    """The code that takes an action to MuJoCo."""
    return Together(
        (_stand_in(_library("rl.control").Environment, "step"), environment),
        (_stand_in(_library("mujoco.engine").Physics, *_PHYSICS_STEP), physics),
        (_stand_in(_library("suite.base").Task, "before_step"), task),
    )


@functools.cache
def settling_gate(environment: type, physics: type, task: type) -> Together:
    """The code of a reset that does nothing but draw a pose and then let it come to rest, as the cheetah's does."""
    return Together(
        (_stand_in(_library("rl.control").Environment, "reset"), environment),
        (_stand_in(_library("mujoco.engine").Physics, "reset_context", "reset", "after_reset", "forward"), physics),
        (_stand_in(_library("suite.cheetah").Cheetah, "initialize_episode"), task),
        (_stand_in(base := _library("suite.base").Task, "initialize_episode"), base),
    )


@functools.cache
def task_gate(physics: type, task: type) -> Together | None:
    """The code that the formulas for these classes stand in for, if there are any."""
    domain, formulas = sys.modules.get(task.__module__), _formulas_for(task)
    if domain is None or formulas is None or physics is not getattr(domain, "Physics", None):
        return None
    modules = {"rewards": ("tolerance", "_sigmoids"), "control": ("flatten_observation",)}
    used = {name: functions for name, functions in modules.items() if name in vars(domain)}
    names: list[tuple[Any, Any]] = [(physics, _methods(physics, _PHYSICS_READS)), (task, _methods(task, _TASK_STEP))]
    names.append((domain, (*used, *formulas.helpers)))
    names += [(_library(_PLACES[name]), functions) for name, functions in used.items()]
    return Together(*((_stand_in(holder, *own), holder) for holder, own in names))


@functools.cache
def formula_gates(environment: type, physics: type, task: type) -> tuple[Together, ...]:
    """All that a step by formulas stands in for. Empty if there are no formulas."""
    gate = task_gate(physics, task)
    return () if gate is None else (step_gate(environment, physics, task), gate)


def declare_all() -> None:
    """For the tools that record and compare fingerprints."""
    environment = _library("rl.control").Environment
    for domain in _library("suite")._DOMAINS.values():
        for task in (own for own in vars(domain).values() if isinstance(own, type) and _formulas_for(own)):
            formula_gates(environment, domain.Physics, task)
    settling_gate(environment, (cheetah := _library("suite.cheetah")).Physics, cheetah.Cheetah)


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
    found = getattr(importlib.import_module(ours), task.__name__, None)
    return found if isinstance(found, type) and issubclass(found, Formulas) else None


def _methods(cls: type, inherited: tuple[str, ...]) -> tuple[str, ...]:
    own = {name for name, value in vars(cls).items() if callable(value)}
    return tuple(sorted({*inherited, *own}.difference(_NOT_AT_A_STEP)))


def _library(module: str) -> Any:
    return importlib.import_module(f"dm_control.{module}")


@functools.cache
def _stand_in(target: Any, *names: str) -> StandIn:
    return StandIn(_FIX, target, *names, is_reviewed=is_reviewed)
