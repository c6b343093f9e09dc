"""From the arguments of ``DMControlEnv(..., num_envs=N)`` to an env."""

from __future__ import annotations

import functools
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import torchrl.envs

from torchrl_devicefix.envs.dm_control.batch.env import BatchedDMControlEnv, seed_chain
from torchrl_devicefix.envs.dm_control.batch.episodes import Episodes
from torchrl_devicefix.envs.dm_control.batch.mixture import Mixture
from torchrl_devicefix.envs.dm_control.building import arguments
from torchrl_devicefix.envs.dm_control.layers import layers
from torchrl_devicefix.envs.dm_control.simulation import DRAWN_BY_LQR
from torchrl_devicefix.envs.dm_control.tasks.review import is_suite_task
from torchrl_devicefix.envs.stepping.batch.pool import checked_count, missing_batch
from torchrl_devicefix.state.seeds import note_seed, note_seeds, seeds_given
from torchrl_devicefix.workers import nesting

_OF_THE_WHOLE = ("spec_locked", "auto_reset", "auto_reset_replace", "policy", "compile")


def make_batch(cls: Any, args: tuple[Any, ...], kwargs: dict[str, Any], is_subclass: bool) -> Any:
    """A class or a task of the user's own may keep any state, so it gets a ``SerialEnv``."""
    size, threads = (checked_count(name, kwargs.pop(name, None)) for name in ("num_envs", "num_threads"))
    if size is None:
        if threads is not None:
            raise TypeError("num_threads needs num_envs: a single env steps on the caller's thread.")
        return cls(*args, **kwargs)
    if (shape := tuple(kwargs.pop("batch_size", None) or ())) not in ((), (size,)):
        raise ValueError(f"num_envs={size} gives the batch size ({size},), but got batch_size={shape}.")
    outer = {name: kwargs.pop(name) for name in _OF_THE_WHOLE if name in kwargs}
    seeds, (calls, is_mixed) = _seeds(kwargs, size), _call_for_each_task(args, kwargs, size)
    shares = [share.tolist() for share in np.array_split(np.arange(size), len(calls))]
    makers = [
        functools.partial(cls, *own_args, **(own | ({"seed": seeds[index], "_seed": None} if seeds else {})))
        for (own_args, own), share in zip(calls, shares, strict=True)
        for index in share
    ]
    singles = [] if is_subclass else [makers[share[0]]() for share in shares]
    _check_specs(singles)
    if is_subclass or not all(map(_is_batchable, singles)):
        logging.getLogger("torchrl_devicefix").info(
            "The class or the task is not dm_control's, so a SerialEnv runs it."
        )
        return torchrl.envs.SerialEnv(size, makers if seeds or is_mixed else makers[0], **outer)
    if lack := missing_batch():
        raise ImportError(f"{lack}. Install mujoco>=4.2, or use a SerialEnv.")

    given = {**kwargs, **(kwargs.get("task_kwargs") or {})}
    source = given.get("random") if given.get("_seed") is None else given["_seed"]
    parts = []
    for single, share in zip(singles, shares, strict=True):
        streams = [_stream(seeds[index] if seeds else source) for index in share]
        parts.append(episodes := Episodes(single._env, streams, threads, share[0]))
        if single.env_name == "lqr":
            _build_each(episodes, [makers[index] for index in share])
    names = [single.task_name for single, share in zip(singles, shares, strict=True) for _ in share]
    env = BatchedDMControlEnv(singles[0], *((Mixture(parts), names) if is_mixed else (parts[0], names[0])), **outer)
    base = list(nesting.layers(env))[-1]
    if arguments.is_list(kwargs.get("seed")):
        note_seeds(base, seeds)
    else:
        for first in seeds_given(singles[0]):
            note_seed(base, first)
    return env


def _seeds(kwargs: dict[str, Any], size: int) -> list[int]:
    """Each env's, if ``seed`` is given."""
    if arguments.is_list(seed := kwargs.get("seed")):
        if kwargs.get("_seed") is not None:
            raise ValueError("seed and _seed mean the same. Give one of them.")
        return arguments.checked_seeds(seed, size)
    arguments.pop_seed(dict(kwargs))
    return [] if seed is None else seed_chain(seed, size)


def _call_for_each_task(
    args: tuple[Any, ...], kwargs: dict[str, Any], size: int
) -> tuple[list[tuple[tuple[Any, ...], dict[str, Any]]], bool]:
    """The arguments of a single env of each task, and whether the tasks came as a list."""
    by_name = "task_name" in kwargs or len(args) < 2
    tasks: Any = kwargs.get("task_name") if by_name else args[1]
    if not arguments.is_list(tasks):
        return [(args, kwargs)], False
    if not (len(tasks) and all(isinstance(task, str) for task in tasks)):
        raise TypeError(f"Expected the name of a task or a list of names, but got {tasks!r}.")
    if len(tasks) > size:
        raise ValueError(f"num_envs={size} is too few for the {len(tasks)} tasks {', '.join(tasks)}.")
    if by_name:
        return [(args, {**kwargs, "task_name": task}) for task in tasks], True
    return [((args[0], task, *args[2:]), kwargs) for task in tasks], True


def _check_specs(singles: Sequence[Any]) -> None:
    for other in singles[1:]:
        ours, theirs = (
            dict(env.full_observation_spec.items(True, True), action=env.action_spec) for env in (singles[0], other)
        )
        for key in {**ours, **theirs}:
            if key not in ours or key not in theirs or ours[key] != theirs[key]:
                one, two = (
                    f"has the shape {tuple(own[key].shape)}" if key in own else "is absent" for own in (ours, theirs)
                )
                names = singles[0].task_name, other.task_name
                how = "has other bounds" if one == two else f"{one} in {names[0]!r} and {two} in {names[1]!r}"
                raise ValueError(f"The tasks {names[0]!r} and {names[1]!r} cannot share a batch: {key!r} {how}.")


def _is_batchable(single: Any) -> bool:
    *wrappers, core = layers(single._env)
    if not is_suite_task(core) or len(wrappers) != bool(single.from_pixels):
        return False
    attributes = (value for part in (core, core.task, core.physics) for value in vars(part).values())
    return type(core.physics).__module__.startswith("dm_control.") and not any(map(callable, attributes))


def _stream(source: Any) -> np.random.RandomState:
    return source if isinstance(source, np.random.RandomState) else np.random.RandomState(source)


def _build_each(episodes: Episodes, makers: list[Any]) -> None:
    for name in DRAWN_BY_LQR:  # so that a saved state has them, even if all envs drew the same
        episodes.pool.vary(name)
    for index, make in enumerate(makers):
        simulator = make()._env
        episodes.pool.adopt(index, simulator.physics.model.ptr)
        episodes.tasks[index]._random = simulator.task.random
