"""Looking inside a dm_env environment that may be wrapped many times."""

from __future__ import annotations

import sys
from typing import Any

from torchrl_devicefix.simulation.members import attributes
from torchrl_devicefix.simulation.streams import walk
from torchrl_devicefix.state.classes import is_a


def layers(env: Any) -> list[Any]:
    """The environment and those that it wraps, outermost first."""
    found = [env]
    while True:
        held = (value for value in attributes(found[-1]).values() if is_a(value, "dm_env", "Environment"))
        inner = next((value for value in held if all(value is not layer for layer in found)), None)
        if inner is None:
            return found
        found.append(inner)


def is_pixel_wrapper(env: Any) -> bool:
    return type(env) is getattr(sys.modules.get("dm_control.suite.wrappers.pixels"), "Wrapper", None)


def is_composer(env: Any) -> bool:
    return is_a(env, "dm_control.composer.environment", "Environment")


def physics_of(env: Any) -> Any:
    """The MuJoCo physics of an environment, or ``None``."""
    candidates = (getattr(layer, "physics", None) for layer in reversed(layers(env)))
    return next((physics for physics in candidates if is_a(physics, "dm_control.mujoco.engine", "Physics")), None)


def has_random_maze(env: Any) -> bool:
    """labmaze draws its mazes from a generator in C++, which can be neither read nor seeded again."""
    return "labmaze" in sys.modules and any(is_a(obj, "labmaze", "RandomMaze") for _, obj in walk({"env": env}))
