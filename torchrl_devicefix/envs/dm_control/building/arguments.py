"""Checking the names that a user gives, and suggesting the nearest right one."""

from __future__ import annotations

import difflib
import inspect
import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch

# What DMControlWrapper._build_env reads.
WRAPPER_OPTIONS = ("from_pixels", "pixels_only", "camera_id", "render_kwargs", "dtype", "categorical_action_encoding")
# What torchrl has taken out before the env is built.
ENV_OPTIONS = (
    *("device", "batch_size", "frame_skip", "allow_done_after_reset", "spec_locked", "convert_actions_to_numpy"),
    *("num_envs", "num_threads", "num_workers", "auto_reset", "auto_reset_replace", "policy", "compile"),
)
SEED_NAMES = ("seed", "_seed")


def nearest(name: object, known: Iterable[str]) -> str | None:
    by_lower_case = {other.lower(): other for other in known}
    matches = difflib.get_close_matches(str(name).lower(), by_lower_case, n=1)
    return by_lower_case[matches[0]] if matches else None


def hint(name: object, known: Iterable[str]) -> str:
    known = sorted(set(known))
    near = nearest(name, known)
    return f"{f'Did you mean {near!r}? ' if near else ''}The choices are {', '.join(known)}."


def check_names(given: Any, function: Callable[..., Any], what: str, others: Iterable[str] = ()) -> None:
    """Raise if ``function`` does not take one of the names in ``given``. ``others`` may be suggested too."""
    if not isinstance(given, Mapping):
        raise TypeError(f"{what} must be a dict, but got {given!r}.")
    parameters = inspect.signature(function).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return
    for name in given:
        if name not in parameters:
            raise TypeError(f"{what} got an unexpected keyword argument {name!r}. {hint(name, [*parameters, *others])}")


def is_list(value: Any) -> bool:
    return isinstance(value, list | tuple | range) or (isinstance(value, np.ndarray | torch.Tensor) and value.ndim > 0)


def checked_seeds(seeds: Any, size: int) -> list[int]:
    """One for each env of a batch."""
    seeds = seeds.tolist() if hasattr(seeds, "tolist") else list(seeds)
    if len(seeds) != size:
        raise ValueError(f"A list of seeds needs one for each of the {size} envs, but it has {len(seeds)}.")
    for seed in seeds:
        if not (isinstance(seed, numbers.Integral) and 0 <= int(seed) < 2**32):
            raise ValueError(f"Each seed must be an integer from 0 to 2**32 - 1, but got {seed!r}.")
    return list(map(int, seeds))


def pop_seed(kwargs: dict[str, Any]) -> int | None:
    if is_list(kwargs.get("seed")):
        raise ValueError(
            f"A list of seeds needs num_envs. Otherwise seed must be an integer, but got {kwargs['seed']!r}."
        )
    seeds = [seed for name in SEED_NAMES if (seed := kwargs.pop(name, None)) is not None]
    for seed in seeds:
        if isinstance(seed, str | float) or (isinstance(seed, numbers.Integral) and not 0 <= int(seed) < 2**32):
            raise ValueError(f"seed must be None or an integer from 0 to 2**32 - 1, but got {seed!r}.")
    if len(seeds) > 1 and seeds[0] != seeds[1]:
        raise ValueError(f"seed and _seed mean the same, but got seed={seeds[0]} and _seed={seeds[1]}.")
    return seeds[0] if seeds else None


def check_frame_skip(frame_skip: Any) -> None:
    if not isinstance(frame_skip, int) or frame_skip < 1:
        raise ValueError(f"frame_skip must be an integer of at least 1, but got {frame_skip!r}.")
