"""Telling a simulation's progress, which a load restores, from its configuration, which a load leaves alone.

Until an env's first step only its resets make progress, and whatever else changes is the user's doing. From then on
every change is progress, except an edit between a save and a load with no step in between.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torchrl_devicefix.state import changes
from torchrl_devicefix.state.components import guard_attributes

# True on an env from a reset, a save or a load until its next step, which must first call ``Ledger.note_step``.
AT_REST = "_simulation_at_rest"
_BOOK = "_simulation_ledger"
_WATCHED_RESETS = 4  # watching is slow, and some programs only ever reset


class Ledger:
    """A view of plain values that are kept on the env.

    Args:
        env: The env.
        read: Gives the settings as they are now. Those under "python" are attributes, and the rest are the model's.
    """

    def __init__(self, env: object, read: Callable[[], dict[str, Any]]) -> None:
        self._env, self._read = env, read
        if _BOOK not in vars(env):
            vars(env)[_BOOK] = {"baseline": changes.frozen(now := read()), "resets_to_watch": _WATCHED_RESETS}
            self._write(of_the_run=None, stepped=False, in_use=False)
            self._look(now)

    @staticmethod
    def drop(env: object) -> None:
        """For a new simulator."""
        vars(env).pop(_BOOK, None)

    @contextlib.contextmanager
    def resetting(self) -> Iterator[None]:
        if watched := self._book["resets_to_watch"]:
            self._take_edits()
        yield
        self._write(stepped=False, resets_to_watch=max(watched - 1, 0))
        vars(self._env)[AT_REST] = True
        if watched:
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

    def progress(self, is_a_save: bool = True) -> changes.Change:
        """What the run has changed."""
        if self._book["resets_to_watch"]:
            self._take_edits()
        now = self._read()
        if is_a_save:
            self._write(in_use=True)
            if self._book["seen"] is None:
                self._look(now)
        return changes.difference(self._book["baseline"], now)

    def before_load(self) -> None:
        guard_attributes(self._env, _BOOK, AT_REST)
        self._take_edits()

    def settings_with(self, progress: changes.Change, all_attributes: bool = False) -> dict[str, Any]:
        """This env's configuration, with that progress in place of its own."""
        marks = dict(self._book["of_the_run"] or {})
        # An env that was only tried out, as by check_env_specs, may have been configured after that.
        if all_attributes or self._book["stepped"] or self._book["in_use"]:
            marks["python"] = True
        self._mark(progress)
        return changes.changed(changes.reverted(self._read(), self._book["baseline"], marks), progress)

    def after_load(self) -> None:
        self._write(in_use=True)
        self._look(self._read())

    @property
    def _book(self) -> dict[str, Any]:
        return vars(self._env)[_BOOK]

    def _write(self, **entries: Any) -> None:
        vars(self._env)[_BOOK] = {**self._book, **entries}  # a new dict, since a failed load puts the old one back

    def _mark(self, change: changes.Change) -> None:
        self._write(of_the_run=changes.marked(self._book["of_the_run"], change))

    def _look(self, now: dict[str, Any]) -> None:
        self._write(seen=changes.frozen(now, with_checksums=False))
        vars(self._env)[AT_REST] = True

    def _take_edits(self) -> None:
        if self._book["seen"] is not None and (edits := changes.difference(self._book["seen"], now := self._read())):
            self._write(baseline=changes.changed(self._book["baseline"], edits, is_frozen=True))
            self._look(now)
