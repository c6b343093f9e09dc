"""Telling a simulation's progress, which a load restores, from its configuration, which a load leaves alone.

Until an env's first step only its resets make progress, and whatever else changes is the user's doing. From then on
every change is saved as progress, except an edit between a save and a load with no step in between. A load takes back
the loading env's own changes only where its code can have made them.
"""

from __future__ import annotations

import contextlib
import enum
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from torchrl_devicefix.state import changes, global_draws, user_code
from torchrl_devicefix.state.guards import guard_attributes
from torchrl_devicefix.state.run_code import RunCode

Objects = Iterable[tuple[str, Any, Any]]

# True on an env from a reset, a save or a load until its next step, which must first call ``Ledger.note_step``.
AT_REST = "_simulation_at_rest"
_BOOK = "_simulation_ledger"
_IMMUTABLE = (type(None), int, float, str, tuple, np.generic, enum.Enum)
_CONSTANT = (int, float, str, np.generic)
_WATCHED_RESETS = 4  # watching is slow, and some programs only ever reset
_MOST_WATCHED_ITEMS = 20_000
_DRAWN = "drawn"


class Ledger:
    """A view of plain values that are kept on the env.

    Args:
        env: The env.
        read: Gives the settings as they are now. Those under "python" are attributes, and the rest are the model's.
        walk: Gives the objects that have those attributes, as ``python_state.walk`` does.
    """

    def __init__(self, env: object, read: Callable[[], dict[str, Any]], walk: Callable[[], Objects] = tuple) -> None:
        self._env, self._read, self._walk = env, read, walk
        if _BOOK not in vars(env):
            written = functools.cache(lambda: set().union(*(user_code.written(obj.__class__) for _, obj, _ in walk())))
            baseline = changes.frozen(now := read(), is_written=lambda name: name in written())
            # Where each look would take seconds, all that changes from here on is progress.
            is_vast = changes.has_more_items(now, _MOST_WATCHED_ITEMS)
            vars(env)[_BOOK] = {"baseline": baseline, "resets_to_watch": _WATCHED_RESETS, "is_vast": is_vast}
            self._write(of_the_run=None, stepped=False, in_use=is_vast)
            self._look(now)

    @staticmethod
    def drop(env: object) -> None:
        """For a new simulator."""
        vars(env).pop(_BOOK, None)

    @staticmethod
    def is_unstepped(env: object) -> bool:
        """Whether the env is in the resets with which a run begins."""
        return bool(vars(env).get(_BOOK, {}).get("resets_to_watch"))

    @contextlib.contextmanager
    def resetting(self) -> Iterator[None]:
        self.before_reset()
        with global_draws.watching(self._env) if self._book["resets_to_watch"] else contextlib.nullcontext():
            yield
        self.after_reset()

    @property
    def is_watching(self) -> bool:
        """If not, it loses next to nothing by missing a reset or a step."""
        return bool(self._book["resets_to_watch"]) or self._book["seen"] is not None

    def before_reset(self) -> None:
        if self._book["resets_to_watch"]:
            self._take_edits()

    def after_reset(self) -> None:
        watched = self._book["resets_to_watch"]
        self._write(stepped=False, resets_to_watch=max(watched - 1, 0))
        vars(self._env)[AT_REST] = True
        if watched and not self._book.get("is_vast"):
            now = self._read()
            self._mark(changes.difference(self._book["seen"], now))
            self._look(now)
        else:
            self._write(seen=None)

    def note_step(self) -> None:
        if self._book["resets_to_watch"]:
            self._take_edits()
        self._write(seen=None, stepped=True, resets_to_watch=0)
        vars(self._env)[AT_REST] = False

    def after_trial(self) -> None:
        """The steps so far have only tried the env out, and the script is yet to set it up."""
        self._mark(changes.difference(self._book["baseline"], now := self._read()))
        self._write(stepped=False, resets_to_watch=_WATCHED_RESETS)
        self._look(now)

    def progress(self, is_a_save: bool = True) -> changes.Change:
        """What the run has changed."""
        if self._book["resets_to_watch"]:
            self._take_edits()
        now = self._read()
        if is_a_save:
            self._write(in_use=True)
            if self._book["seen"] is None:
                self._look(now)
        progress, draws = changes.difference(self._book["baseline"], now), self._draws(now)
        return changes.with_part(progress, (_DRAWN,), (changes.VALUE, draws)) if draws else progress

    def before_load(self) -> None:
        guard_attributes(self._env, _BOOK, AT_REST)
        self._take_edits()

    def settings_with(
        self, progress: changes.Change, code: RunCode, all_attributes: bool = False, in_part: bool = False
    ) -> dict[str, Any]:
        """This env's configuration, with that progress in place of its own. ``in_part``: the episode is not wanted."""
        now, baseline, marks = self._read(), self._book["baseline"], self._book["of_the_run"]
        # An env that was only tried out, as by check_env_specs, may have been configured after that.
        if self._book["stepped"] or self._book["in_use"]:
            marks = changes.marked(marks, _made_by(code, changes.difference(baseline, now)))
        if all_attributes:
            marks = {**(marks or {}), "python": True}
        progress = self._with_draws(progress, now)
        if not in_part and (place := changes.lost(now, baseline, marks, progress)):
            raise ValueError(f"its {place} has changed and is too large to have been kept; load into a new env")
        self._mark(progress)
        return changes.changed(changes.reverted(now, baseline, marks), progress)

    def after_load(self) -> None:
        self._write(in_use=True)
        self._look(self._read())

    def _draws(self, now: dict[str, Any]) -> dict[str, tuple[dict[str, Any], dict[str, Any]]]:
        """For each object, what its constructor has drawn at random, and the constants that it has set beside that."""
        draws = {}
        for path, obj, _ in self._walk():
            own, drawn = now["python"].get(path, {}), user_code.drawn(obj.__class__)
            if values := {name: own[name] for name in sorted(drawn & own.keys())}:
                constants = sorted((user_code.constants(obj.__class__) - drawn) & own.keys())
                draws[path] = values, {name: own[name] for name in constants if isinstance(own[name], _CONSTANT)}
        return draws

    def _with_draws(self, progress: changes.Change, now: dict[str, Any]) -> changes.Change:
        """An object that was built with other constants keeps its own draws, which may depend on them."""
        if (saved := changes.entries(progress).get(_DRAWN)) is None:
            return progress
        progress = changes.with_part(progress, (_DRAWN,), None)
        for path, (_, constants) in self._draws(now).items():
            values, saved_constants = saved[1].get(path, ({}, None))
            for name, value in values.items() if saved_constants == constants else ():
                progress = changes.with_part(progress, ("python", path, name), (changes.VALUE, value))
        return progress

    @property
    def _book(self) -> dict[str, Any]:
        return vars(self._env)[_BOOK]

    def _write(self, **entries: Any) -> None:
        vars(self._env)[_BOOK] = {**self._book, **entries}  # a new dict, since a failed load puts the old one back

    def _mark(self, change: changes.Change) -> None:
        self._write(of_the_run=changes.marked(self._book["of_the_run"], change))

    def _look(self, now: dict[str, Any]) -> None:
        self._write(seen=None if self._book.get("is_vast") else changes.frozen(now, with_checksums=False))
        vars(self._env)[AT_REST] = True

    def _take_edits(self) -> None:
        if self._book["seen"] is not None and (edits := changes.difference(self._book["seen"], now := self._read())):
            self._write(baseline=changes.changed(self._book["baseline"], edits, is_frozen=True))
            self._look(now)


def _made_by(code: RunCode, change: changes.Change) -> changes.Change:
    """Less what only the script can have changed: a number that the code never binds, or a part of the model that it
    never names."""
    model = {key: part for key, part in changes.entries(change).items() if key != "python"}
    own = _named_in(code, (changes.ENTRIES, model, None))
    attributes = changes.entries(change).get("python")
    for path, of_object in changes.entries(attributes).items():
        for name, part in changes.entries(of_object).items():
            if part[0] == changes.VALUE and isinstance(part[1], _IMMUTABLE) and not code.may_bind(path, name):
                attributes = changes.with_part(attributes, (path, name), None)
    return changes.with_part(own, ("python",), attributes)


def _named_in(code: RunCode, change: changes.Change) -> changes.Change:
    parts = {
        key: _named_in(code, part) if part[0] == changes.ENTRIES else part
        for key, part in changes.entries(change).items()
        if part[0] == changes.ENTRIES or key.rpartition(".")[2] in code.mentioned
    }
    return changes.ENTRIES, parts, None
