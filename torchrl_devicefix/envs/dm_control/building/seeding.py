"""Seeding a dm_env environment, for which dm_env has no interface."""

from __future__ import annotations

import random
import warnings
from typing import Any

import numpy as np
import torch

from torchrl_devicefix.envs.dm_control.layers import has_random_maze, is_composer, layers
from torchrl_devicefix.envs.dm_control.simulation import DRAWN_BY_LQR
from torchrl_devicefix.simulation.streams import streams_within
from torchrl_devicefix.swap import changed_results

_DRAWN = "_model_drawn_without_seed"


def has_suite_stream(env: Any) -> bool:
    """Whether the task holds the stream, as in the suite. Upstream can seed those."""
    return not is_composer(layers(env)[-1]) and hasattr(getattr(env, "task", None), "_random")


def seed_streams(env: Any, seed: int) -> None:
    """Seed every generator within ``env``. That of the innermost layer gets ``seed`` itself."""
    core = layers(env)[-1]
    if has_suite_stream(env):
        env.task._random = np.random.RandomState(seed)
        return
    found = {id(stream): stream for holder in (core, env) for stream in streams_within(holder)}
    for index, stream in enumerate(found.values()):
        _seed(stream, int(np.random.SeedSequence([seed, index]).generate_state(1)[0]) if index else seed)
    if is_composer(core):
        core._fixed_random_state = core.random_state.get_state()
    if has_random_maze(env):
        message = "The seed does not reach the layout of a random maze. Call numpy.random.seed() before building it."
        warnings.warn(message, stacklevel=2)
    if not found:
        if callable(method := getattr(env, "seed", None)):
            method(seed)
        else:
            message = f"{type(core).__name__} holds no random generator and has no seed(), so the seed has no effect."
            warnings.warn(message, stacklevel=2)


def _seed(stream: np.random.RandomState | np.random.Generator | random.Random | torch.Generator, seed: int) -> None:
    if isinstance(stream, np.random.Generator):
        stream.bit_generator.state = type(stream.bit_generator)(seed).state
    elif isinstance(stream, torch.Generator):
        stream.manual_seed(seed)
    else:
        stream.seed(int(seed))


def note_drawn_model(env: Any) -> None:
    """Of the suite's domains, only lqr draws a model when it is built. A seeded one repeats as it is."""
    given = {**env._constructor_kwargs, **(env._constructor_kwargs.get("task_kwargs") or {})}
    if given.get("env_name") == "lqr" and all(given.get(name) is None for name in ("seed", "_seed", "random")):
        vars(env)[_DRAWN] = {name: getattr(env.physics.model, name).copy() for name in DRAWN_BY_LQR}


def redraw_model(env: Any, seed: int) -> None:
    """Once, since a script that seeds every episode means to stay with one system."""
    if _DRAWN in vars(env):
        from dm_control import suite

        changed_results("dm_control.drawn_model")
        seeded = suite.load(env.env_name, env.task_name, {"random": seed}).physics.model
        for name, as_drawn in vars(env).pop(_DRAWN).items():
            own = getattr(env.physics.model, name)
            np.copyto(own, getattr(seeded, name), where=own == as_drawn)  # not what a script or a load has set


def seed_of(stream: Any) -> Any:
    """The seed of a RandomState that nothing has drawn from: it is the first word of its key."""
    if not isinstance(stream, np.random.RandomState):
        return stream if isinstance(stream, int | np.integer) else None
    key = stream.get_state(legacy=False)["state"].get("key", [0])  # type: ignore[call-overload]
    return int(key[0]) if np.array_equal(key, np.random.RandomState(key[0]).get_state()[1]) else None  # type: ignore[index]
