"""The one warning of a save or a load that is not exact."""

from __future__ import annotations

import warnings
from collections.abc import Iterable

DECLARE_IT = "Give the class that holds it get_simulation_state() and set_simulation_state(state)."
REDRAW = "the function of redraw_model"  # a place where the set-ups of two batches may differ
_MOST_NAMES = 8
_TOLD = "_reasons_told_at_a_save"


class ResumeWarning(UserWarning):
    """A run will not go on exactly as the saved one would have. As an error, it leaves a load undone."""


def warn(message: str) -> None:
    warnings.warn(message, ResumeWarning, stacklevel=3)


def warn_at_save(owner: object, reasons: Iterable[str]) -> None:
    """Once for each reason why a load of what ``owner`` saves will not be exact."""
    for reason in dict.fromkeys(filter(None, reasons)):
        if reason not in (told := vars(owner).get(_TOLD, ())):
            warn(f"A load of this state will start a new episode: {reason}")
            vars(owner)[_TOLD] = (*told, reason)


def warn_of_other_set_up(places: Iterable[str]) -> None:
    if names := list(dict.fromkeys(places)):
        more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
        warn(
            f"This env was set up differently from the saved one, in {', '.join(names[:_MOST_NAMES])}{more}. It keeps "
            "its own set-up, with the saved progress on top. To resume exactly, build it alike, and seed what its "
            "constructor draws."
        )
