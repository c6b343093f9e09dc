"""From the arguments of ``DMControlEnv(..., num_envs=N)`` to an env."""

from __future__ import annotations

import functools
import importlib.util
import logging
import numbers
from typing import Any

import numpy as np
import torchrl.envs

from torchrl_devicefix.envs.dm_control.batch.env import BatchedDMControlEnv, seed_chain
from torchrl_devicefix.envs.dm_control.batch.episodes import Episodes
from torchrl_devicefix.envs.dm_control.building import arguments
from torchrl_devicefix.envs.dm_control.layers import layers
from torchrl_devicefix.envs.dm_control.simulation import DRAWN_BY_LQR
from torchrl_devicefix.envs.dm_control.tasks.review import is_suite_task
from torchrl_devicefix.state.seeds import note_seed, seeds_given
from torchrl_devicefix.workers import nesting

_OF_THE_WHOLE = ("spec_locked", "auto_reset", "auto_reset_replace", "policy", "compile")


def make_batch(cls: Any, args: tuple[Any, ...], kwargs: dict[str, Any], is_subclass: bool) -> Any:
    """A class or a task of the user's own may keep any state, so it gets a ``SerialEnv``."""
    size, threads = (_pop_count(kwargs, name) for name in ("num_envs", "num_threads"))
    if size is None:
        if threads is not None:
            raise TypeError("num_threads needs num_envs: a single env steps on the caller's thread.")
        return cls(*args, **kwargs)
    if (shape := tuple(kwargs.pop("batch_size", None) or ())) not in ((), (size,)):
        raise ValueError(f"num_envs={size} gives the batch size ({size},), but got batch_size={shape}.")
    outer = {name: kwargs.pop(name) for name in _OF_THE_WHOLE if name in kwargs}
    arguments.pop_seed(dict(kwargs))
    seed = kwargs.get("seed")
    own = [{}] * size if seed is None else [{"seed": own, "_seed": None} for own in seed_chain(seed, size)]
    makers = [functools.partial(cls, *args, **{**kwargs, **seeds}) for seeds in own]
    if is_subclass or not _is_batchable(single := makers[0]()):
        logging.getLogger("torchrl_devicefix").info(
            "The class or the task is not dm_control's, so a SerialEnv runs it."
        )
        return torchrl.envs.SerialEnv(size, makers[0] if seed is None else makers, **outer)
    _check_mujoco()

    given = {**kwargs, **(kwargs.get("task_kwargs") or {})}
    source = given.get("random") if given.get("_seed") is None else given["_seed"]
    streams = [_stream(seeds.get("seed", source)) for seeds in own]
    episodes = Episodes(single._env, streams, threads)
    if single.env_name == "lqr":
        _build_each(episodes, makers)
    env = BatchedDMControlEnv(single, episodes, **outer)
    for first in seeds_given(single):
        note_seed(list(nesting.layers(env))[-1], first)
    return env


def _pop_count(kwargs: dict[str, Any], name: str) -> int | None:
    count = kwargs.pop(name, None)
    if count is not None and (isinstance(count, bool) or not isinstance(count, numbers.Integral) or int(count) < 1):
        raise ValueError(f"{name} must be an integer of at least 1, but got {count!r}.")
    return None if count is None else int(count)


def _is_batchable(single: Any) -> bool:
    *wrappers, core = layers(single._env)
    if not is_suite_task(core) or len(wrappers) != bool(single.from_pixels):
        return False
    attributes = (value for part in (core, core.task, core.physics) for value in vars(part).values())
    return type(core.physics).__module__.startswith("dm_control.") and not any(map(callable, attributes))


def _check_mujoco() -> None:
    import mujoco

    if importlib.util.find_spec("mujoco.batch") is None:
        raise ImportError(
            f"num_envs needs mujoco.batch, which MuJoCo {mujoco.__version__} lacks. "
            "Install mujoco>=4.2, or use a SerialEnv."
        )


def _stream(source: Any) -> np.random.RandomState:
    return source if isinstance(source, np.random.RandomState) else np.random.RandomState(source)


def _build_each(episodes: Episodes, makers: list[Any]) -> None:
    for name in DRAWN_BY_LQR:  # so that a saved state has them, even if all envs drew the same
        episodes.pool.vary(name)
    for index, make in enumerate(makers):
        simulator = make()._env
        episodes.pool.adopt(index, simulator.physics.model.ptr)
        episodes.tasks[index]._random = simulator.task.random
