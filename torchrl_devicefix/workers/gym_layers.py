"""The wrappers and the core of a Gymnasium env, under names that do not depend on how deep they lie."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

CORE = "core"
STATISTICS = {"NormalizeObservation": "obs_rms", "NormalizeReward": "return_rms"}
# On a normalising wrapper: its count, for as long as only resets and trials have raised it. None during one.
_COUNT_WITHOUT_STEPS = "_count_without_steps"
_THREADED = ("torchrl_devicefix.envs.gym.batch.vector_env", "ThreadedVectorEnv")
# They only look on, so a state moves between envs with and without them.
_ONLOOKERS = ("PassiveEnvChecker", "AddRenderObservation", "HumanRendering", "RenderCollection", "RecordVideo")


def is_gym(obj: Any, module: str, name: str, *packages: str) -> bool:
    """``isinstance`` for a class of these packages: by default Gymnasium and the older Gym."""
    bases = (getattr(sys.modules.get(package + module), name, None) for package in packages or ("gymnasium", "gym"))
    return any(base is not None and issubclass(type(obj), base) for base in bases)


def is_threaded(core: Any) -> bool:
    """Whether this is the plugin's vector env, whose envs are in this process."""
    return (type(core).__module__, type(core).__name__) == _THREADED


def name_in_states(cls: type) -> str:
    """That vector env goes by the name of Gymnasium's, so that each takes the other's state."""
    return "AsyncVectorEnv" if (cls.__module__, cls.__name__) == _THREADED else cls.__name__


def is_onlooker(layer: Any) -> bool:
    return type(layer).__name__ in _ONLOOKERS and type(layer).__module__.startswith("gym")


def is_core(name: str) -> bool:
    return name.rpartition("/")[2] == CORE


def named_layers(env: Any, prefix: str = "") -> dict[str, Any]:
    """Such as "TimeLimit" and "core", and "0/TimeLimit" and "0/core" within a synchronous vector env."""
    found: dict[str, Any] = {}
    while is_gym(env, "", "Wrapper") or is_gym(env, ".vector", "VectorWrapper"):
        name = prefix + type(env).__name__
        while name in found:
            name += "'"
        found[name], env = env, env.env
    found[prefix + CORE] = env
    for index, inner in enumerate(env.envs if is_gym(env, ".vector", "SyncVectorEnv") else ()):
        found |= named_layers(inner, f"{prefix}{index}/")
    return found


def describe(layers: dict[str, Any]) -> dict[str, str]:
    """What a layer must be in order to take the state of another."""
    return {name: _description(name, layer) for name, layer in layers.items() if not is_onlooker(layer)}


def seed_of(env: Any) -> int | None:
    """The seed of the env's last seeded reset. Without one, Gymnasium draws 128 bits."""
    seeds = (getattr(layer, "_np_random_seed", None) for name, layer in named_layers(env).items() if is_core(name))
    return next((seed for seed in seeds if isinstance(seed, int) and 0 <= seed < 1 << 64), None)


def normalisers(layers: dict[str, Any]) -> Iterator[tuple[str, str, Any]]:
    """The name, the kind and the layer of each wrapper that can be frozen, and whose statistics are the usual ones."""
    for name, layer in layers.items():
        for kind, held in STATISTICS.items() if "_update_running_mean" in getattr(layer, "__dict__", ()) else ():
            if is_gym(layer, ".wrappers", kind) or is_gym(layer, ".wrappers.vector", kind):
                fields = (getattr(vars(layer).get(held), field, None) for field in ("mean", "var", "count"))
                if all(isinstance(field, np.ndarray | np.number | float | int) for field in fields):
                    yield name, kind, layer


def has_seen_no_step(kind: str, wrapper: Any) -> bool:
    """A single sample has no variance, wherever it came from."""
    count = getattr(wrapper, STATISTICS[kind]).count
    envs = wrapper.num_envs if is_gym(wrapper, ".vector", "VectorWrapper") else 1
    return bool(count < 2 * envs or vars(wrapper).get(_COUNT_WITHOUT_STEPS, 0) in (None, count))


def before_looking(layers: dict[str, Any]) -> None:
    for _, kind, wrapper in normalisers(layers):
        if has_seen_no_step(kind, wrapper):
            vars(wrapper)[_COUNT_WITHOUT_STEPS] = None


def after_looking(layers: dict[str, Any]) -> None:
    for _, kind, wrapper in normalisers(layers):
        if vars(wrapper).get(_COUNT_WITHOUT_STEPS, 0) is None:
            vars(wrapper)[_COUNT_WITHOUT_STEPS] = getattr(wrapper, STATISTICS[kind]).count


def skip_first_step_check(layers: dict[str, Any]) -> None:
    """Gymnasium's checker compares an env's first step with the reset before it, and a loaded env may have had none."""
    for layer in layers.values():
        if is_gym(layer, ".wrappers", "PassiveEnvChecker") and not getattr(layer, "checked_reset", True):
            layer.checked_step = layer.checked_data_reuse = True


def _description(name: str, layer: Any) -> str:
    registered = getattr(getattr(layer, "spec", None), "id", None) if is_core(name) else None
    observed = f"{name_in_states(type(layer))} that observes {_shape(getattr(layer, 'observation_space', None))}"
    return observed if registered is None else f"{observed} ({registered})"


def _shape(space: Any) -> Any:
    parts = getattr(space, "spaces", None)
    if isinstance(parts, dict):
        return {key: _shape(part) for key, part in parts.items()}
    return [_shape(part) for part in parts] if isinstance(parts, tuple) else getattr(space, "shape", None)
