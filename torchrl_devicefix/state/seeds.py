"""The seeds that an env was given. They tell a run that is resumed from another run that starts from its state."""

from __future__ import annotations

import operator
import zlib
from collections.abc import Sequence
from typing import Any

from torchrl_devicefix.state.classes import is_a
from torchrl_devicefix.state.guards import guard_attributes

_GIVEN = "_seeds_given"
_OF_RUN = "_seeds_of_run"  # after a resume, those of the saved run
# Set on a collector by a load.
IS_ANOTHER_RUN = "_loaded_another_run"


def note_seed(env: object, seed: Any) -> None:
    if hasattr(seed, "__index__") and vars(env).get(_GIVEN, ())[-1:] != (seed,):
        for name in (_GIVEN, _OF_RUN):
            vars(env)[name] = (*vars(env).get(name, ())[:7], operator.index(seed))  # some scripts seed every episode


def note_seeds(env: object, seeds: Sequence[int]) -> None:
    """A seed for each env of a batch. One number stands for them all."""
    note_seed(env, zlib.crc32(repr(list(seeds)).encode()))


def seeds_given(env: object) -> tuple[int, ...]:
    return vars(env).get(_GIVEN) or _given_to_the_constructor(env)


def seeds_of_run(env: object) -> tuple[int, ...]:
    return vars(env).get(_OF_RUN) or _given_to_the_constructor(env)


def join_run(env: object, seeds: Sequence[int]) -> None:
    guard_attributes(env, _OF_RUN)
    vars(env)[_OF_RUN] = tuple(seeds)


def _given_to_the_constructor(env: object) -> tuple[int, ...]:
    """These two take a seed without calling ``set_seed``."""
    own = vars(env)
    if is_a(env, "torchrl.envs.libs.vmas", "VmasWrapper"):
        own = own["_constructor_kwargs"]
    elif not is_a(env, "torchrl.envs.libs.pettingzoo", "PettingZooWrapper"):
        return ()
    return () if own.get("seed") is None else (operator.index(own["seed"]),)


def is_same_run(given: Sequence[int], saved: Sequence[int] | None) -> bool:
    """True with no seed, with the saved run's last one, or with those that it had before it was seeded again."""
    return saved is None or given == saved[: len(given)] or given[-1:] == saved[-1:]
