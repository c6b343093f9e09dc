"""The seeds that an env was given. They tell a run that is resumed from another run that starts from its state."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from torchrl_devicefix.state.components import guard_attributes

_GIVEN = "_seeds_given"
_OF_RUN = "_seeds_of_run"  # after a resume, those of the saved run
# Set on a collector by a load.
IS_ANOTHER_RUN = "_loaded_another_run"


def note_seed(env: object, seed: Any) -> None:
    if hasattr(seed, "__index__"):
        for name in (_GIVEN, _OF_RUN):
            vars(env)[name] = (*vars(env).get(name, ())[:7], operator.index(seed))  # some scripts seed every episode


def seeds_given(env: object) -> tuple[int, ...]:
    return vars(env).get(_GIVEN, ())


def seeds_of_run(env: object) -> tuple[int, ...]:
    return vars(env).get(_OF_RUN, ())


def join_run(env: object, seeds: Sequence[int]) -> None:
    guard_attributes(env, _OF_RUN)
    vars(env)[_OF_RUN] = tuple(seeds)


def is_same_run(given: Sequence[int], saved: Sequence[int] | None) -> bool:
    """True with no seed, with the saved run's last one, or with those that it had before it was seeded again."""
    return saved is None or given == saved[: len(given)] or given[-1:] == saved[-1:]
