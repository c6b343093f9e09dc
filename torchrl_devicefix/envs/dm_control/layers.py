"""Looking inside a dm_env environment that may be wrapped many times."""

from __future__ import annotations

import contextlib
import sys
from typing import Any


def attributes(obj: Any) -> dict[str, Any]:
    """An object's own attributes, slots included. The suite's wrappers forward ``getattr``, which this avoids."""
    found: dict[str, Any] = {}
    for cls in type(obj).__mro__:
        slots = vars(cls).get("__slots__", ())
        for name in [slots] if isinstance(slots, str) else slots:
            if not name.startswith("__"):
                with contextlib.suppress(AttributeError):
                    found[name] = object.__getattribute__(obj, name)
    with contextlib.suppress(AttributeError):
        found.update(object.__getattribute__(obj, "__dict__"))
    return found


def is_a(obj: Any, module: str, name: str) -> bool:
    """``isinstance`` for a class of a module that need not be installed or imported."""
    cls = getattr(sys.modules.get(module), name, None)
    return cls is not None and isinstance(obj, cls)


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
