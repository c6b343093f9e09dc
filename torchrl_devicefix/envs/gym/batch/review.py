"""Which envs have formulas, and the code of Gymnasium's that a batch stands in for.

Its stand-ins are declared on first use, since Gymnasium must not be imported along with torchrl.
"""

from __future__ import annotations

import functools
import importlib
from typing import Any

from torchrl_devicefix.envs.gym.batch import arms, planar, spatial
from torchrl_devicefix.envs.gym.batch.formulas import Formulas
from torchrl_devicefix.swap.gate import StandIn
from torchrl_devicefix.swap.review import is_reviewed, label

FIX = "gym.batch"
_MODULES = {
    **{name: name.lower() for name in ("Ant", "Hopper", "Humanoid", "HumanoidStandup", "Pusher", "Reacher", "Swimmer")},
    **{"HalfCheetah": "half_cheetah", "Walker2d": "walker2d", "InvertedPendulum": "inverted_pendulum"},
    "InvertedDoublePendulum": "inverted_double_pendulum",
}
FORMULAS: dict[str, type[Formulas]] = {
    f"{name}-v{version}": getattr(module, f"{name}V{version}")
    for name in _MODULES
    for version in (4, 5)
    for module in (arms, planar, spatial)
    if hasattr(module, f"{name}V{version}")  # Pusher-v4 needs MuJoCo 2
}
_OF_ANY_ENV = (
    *("reset", "set_state", "do_simulation", "_step_mujoco_simulation", "_get_reset_info"),
    *("dt", "state_vector", "get_body_com"),
)
_OF_THE_VECTOR_ENV = (
    *("__init__", "reset", "reset_async", "reset_wait", "step", "step_async", "step_wait", "call_async", "call_wait"),
    *("set_attr", "close_extras", "_add_info"),
)


def may_have_formulas(name: Any) -> bool:
    """From the name alone, which may lack its version."""
    return isinstance(name := getattr(name, "id", name), str) and (name in FORMULAS or name in _MODULES)


def env_class(env_id: str) -> type:
    name, _, version = env_id.partition("-")
    return getattr(_library(f"envs.mujoco.{_MODULES[name]}_{version}"), f"{name}Env")


def unreviewed(env_id: str) -> str | None:
    """The first function on the way that is patched, or is not the one that was reviewed."""
    for stand_in, holder in _gates(env_id):
        for name in stand_in.replaced(holder):
            return label(holder, name)
    return None


def declare_all() -> None:
    """For the tools that record and compare fingerprints."""
    for env_id in FORMULAS:
        _gates(env_id)


@functools.cache
def _gates(env_id: str) -> list[tuple[StandIn, Any]]:
    cls, wrappers, vector = env_class(env_id), _library("wrappers"), _library("vector.async_vector_env")
    module = importlib.import_module(cls.__module__)
    own = [name for name, value in vars(cls).items() if callable(value) or isinstance(value, property)]
    names: list[tuple[Any, Any]] = [
        (cls, sorted({*own, *_OF_ANY_ENV} - {"__init__"})),
        (module, ["mass_center"] if hasattr(module, "mass_center") else []),
        *((wrapper, ["reset", "step"]) for wrapper in (wrappers.TimeLimit, wrappers.OrderEnforcing)),
        (vector.AsyncVectorEnv, _OF_THE_VECTOR_ENV),
        (vector, ["_async_worker"]),
    ]
    return [(_stand_in(holder, *own), holder) for holder, own in names if own]


def _library(module: str) -> Any:
    return importlib.import_module(f"gymnasium.{module}")


@functools.cache
def _stand_in(target: Any, *names: str) -> StandIn:
    return StandIn(FIX, target, *names, is_reviewed=is_reviewed)
