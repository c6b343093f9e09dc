"""Watching an env until its first step, so that its set-up is known. After that step nothing is read until a save."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Protocol, TypeVar

from torchrl_devicefix.simulation.digests import TooLargeError, shared_between_envs
from torchrl_devicefix.simulation.libraries import SET_UP
from torchrl_devicefix.simulation.set_up import Root, SetUp

_R = TypeVar("_R")


class Event(enum.Enum):
    """A call whose changes are progress. Large values are read around the first reset, and each trial or load."""

    SEEDING = enum.auto()
    SEEDING_A_BATCH = enum.auto()  # it may reset each env, and they may share their data
    RESET = enum.auto()
    TRIAL = enum.auto()
    LOAD = enum.auto()


class Watch:
    """Kept on the env. A pickle or a deep copy gets ``None`` for it, and is set up as it was copied.

    Attributes:
        failure: Why the set-up is not known. A run that never saves must not fail for that.
    """

    def __init__(self) -> None:
        self.set_up: SetUp | None = None
        self.failure: str | None = None
        self.has_stepped = self.was_interrupted = self._has_been_reset = False
        self._open_calls: list[bool] = []  # whether each reads the large values

    @property
    def is_within_a_call(self) -> bool:
        return bool(self._open_calls)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def begin(self, roots: Callable[[], Mapping[str, Root]], owner: object, event: Event) -> None:
        is_first = event in (Event.RESET, Event.SEEDING_A_BATCH) and not self._has_been_reset
        with_large = (is_first or event in (Event.TRIAL, Event.LOAD)) and not any(self._open_calls)
        self._has_been_reset |= event is Event.RESET
        self.look(roots, owner, with_large)
        if self.set_up is not None:
            self.set_up.forget_seen()
        self._open_calls.append(with_large)

    def finish(self) -> None:
        with_large = self._open_calls.pop()
        with self._noting_failure():
            if self.set_up is not None and not self._open_calls:
                self.set_up.note_progress(with_large)
            elif self.set_up is not None and with_large:
                self.set_up.read_large(as_set_up=False)

    def look(self, roots: Callable[[], Mapping[str, Root]], owner: object, with_large: bool) -> None:
        """Take what the script has set since the last call."""
        if self.has_stepped or self.failure:
            return
        with self._noting_failure():
            if self.set_up is None:
                self.set_up = SetUp(roots(), owner)
            elif not self._open_calls:
                self.set_up.take_edits()
            if with_large and not any(self._open_calls):
                self.set_up.read_large(as_set_up=True)

    def note_step(self, roots: Callable[[], Mapping[str, Root]], owner: object) -> None:
        """A step within a reset or a trial is no step of the run."""
        if not self._open_calls:
            self.look(roots, owner, with_large=True)
            self.has_stepped = True
            if self.set_up is not None:
                self.set_up.end()

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.set_up = None
            self.failure = (
                str(error)
                if isinstance(error, TooLargeError | NotImplementedError)
                else f"it cannot be looked into ({error!r})"
            )


class Watched(Protocol):
    @property
    def watch(self) -> Watch: ...

    def begin(self, event: Event) -> None: ...

    def finish(self) -> None: ...

    def note_step(self) -> None: ...


def has_stepped(env: object) -> bool:
    return (watch := env.__dict__.get(SET_UP)) is not None and watch.has_stepped


@contextlib.contextmanager
def watching(simulations: Iterable[Watched], event: Event) -> Iterator[None]:
    due = [simulation for simulation in simulations if not simulation.watch.has_stepped]
    with shared_between_envs():
        for simulation in due:
            simulation.begin(event)
    try:
        yield
    finally:
        with shared_between_envs():
            for simulation in due:
                simulation.finish()


def stepping(env: Any, step: Callable[..., _R], *arguments: Any) -> _R:
    """Call ``step``, and tell the env's watch. An env has none while the fix that adds ``_simulation()`` is off."""
    watch = env.__dict__.get(SET_UP)
    if watch is None or not (watch.has_stepped or watch.is_within_a_call):
        if not hasattr(type(env), "_simulation"):
            return step(*arguments)
        (simulation := env._simulation()).note_step()
        watch = simulation.watch
    try:
        result = step(*arguments)
    except BaseException:
        watch.was_interrupted = True
        raise
    watch.was_interrupted = False
    return result


def resetting(env: Any, reset: Callable[..., _R], /, *args: Any, **kwargs: Any) -> _R:
    """The same for a reset."""
    with contextlib.nullcontext() if has_stepped(env) else watching([env._simulation()], Event.RESET):
        result = stepping(env, lambda: reset(*args, **kwargs))
    if (watch := env.__dict__.get(SET_UP)) is not None and watch.set_up is not None:
        watch.set_up.let_go_of_dropped()
    return result
