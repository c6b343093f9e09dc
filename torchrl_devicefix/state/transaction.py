"""A load is all or nothing. One inside another joins it, and is undone if the outer one fails."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

from torchrl_devicefix.swap import after_fork

_T = TypeVar("_T")


@dataclass
class Journal:
    """What is still to do when a transaction fails, or succeeds."""

    undo: list[Callable[[], object]] = field(default_factory=list)
    commit: list[Callable[[], object]] = field(default_factory=list)
    guarded: dict[int, object] = field(default_factory=dict)

    def finish(self, succeeded: bool) -> None:
        with _as_current(None):
            for action in self.commit if succeeded else ():
                action()
            for action in () if succeeded else reversed(self.undo):
                with contextlib.suppress(Exception):  # the rest must be undone too, and the first error is the cause
                    action()


_current: ContextVar[Journal | None] = ContextVar("transaction", default=None)
after_fork(lambda: _current.set(None))  # a load may start workers


@contextlib.contextmanager
def transaction(left_open: bool = False) -> Iterator[Journal]:
    """Undo the block's loads if it raises. With ``left_open``, a success leaves ``finish`` to the caller."""
    outer = _current.get()
    journal = Journal(guarded=dict(outer.guarded) if outer else {})
    try:
        with _as_current(journal):
            yield journal
    except BaseException:
        journal.finish(succeeded=False)
        raise
    if outer:
        outer.undo += journal.undo
        outer.commit += journal.commit
        outer.guarded = journal.guarded
    elif not left_open:
        journal.finish(succeeded=True)


def outside_any_transaction() -> contextlib.AbstractContextManager[None]:
    """For loads that are to take effect one by one."""
    return _as_current(None)


def on_failure(function: Callable[..., object], *arguments: Any) -> None:
    """Call this if the transaction fails. The last to be registered is the first to run."""
    if journal := _current.get():
        journal.undo.append(functools.partial(function, *arguments))


def on_success(function: Callable[..., object], *arguments: Any) -> None:
    """Call this once the outermost transaction has succeeded."""
    if journal := _current.get():
        journal.commit.append(functools.partial(function, *arguments))


def at_end(function: Callable[[], object]) -> None:
    on_failure(function)
    on_success(function)


@contextlib.contextmanager
def held_to_the_end(context: contextlib.AbstractContextManager[_T]) -> Iterator[_T]:
    """Leave ``context`` only once all that the block has loaded is committed or undone."""
    stack = contextlib.ExitStack()
    on_failure(stack.close)
    yield stack.enter_context(context)
    on_success(stack.close)


def needs_guard(obj: object) -> bool:
    """True once for each object in a transaction, so that nested loads take one backup between them."""
    journal = _current.get()
    if journal is None or id(obj) in journal.guarded:
        return False
    journal.guarded[id(obj)] = obj
    return True


@contextlib.contextmanager
def _as_current(journal: Journal | None) -> Iterator[None]:
    token = _current.set(journal)
    try:
        yield
    finally:
        _current.reset(token)
