"""Decides for each call whether it is run, recorded or replayed."""

from __future__ import annotations

import gc
import logging
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch

from torchrl_devicefix.replaying import purity, surroundings
from torchrl_devicefix.replaying.arguments import Arguments, Outcome
from torchrl_devicefix.replaying.footprint import Footprint, layout_guard
from torchrl_devicefix.replaying.program import Program
from torchrl_devicefix.replaying.purity import NotReplayableError
from torchrl_devicefix.replaying.recorder import Recorder
from torchrl_devicefix.replaying.watching import Watcher
from torchrl_devicefix.replaying.writing import DivergedError
from torchrl_devicefix.swap.catalogue import PACKAGE, Fix, expand
from torchrl_devicefix.swap.gate import last_declined, note_declined

MOST_RECORDINGS = 6
# Calls that are run before one is recorded. Each recording quadruples that, and replays win it back.
LEAST_PATIENCE, MOST_PATIENCE = 3, 50_000
_REPLAYS_THAT_PAY = 64
_LONGEST_IDLE = 200


class _Recording:
    """One way through a call. It is used once a second recording has come out the same."""

    def __init__(
        self, structure: list[Any], layouts: Callable[..., bool], footprint: Footprint, program: Program
    ) -> None:
        self.structure, self.layouts, self.footprint, self.program = structure, layouts, footprint, program
        self.is_confirmed = False
        self.credit = 2  # what diverging uses up
        self.idle = 0  # calls since its last use that nothing has fitted

    def fits(self, arguments: Arguments) -> bool:
        return self.structure == arguments.structure and self.layouts(*arguments.tensors) and self.footprint.holds()


class History:
    """Of one method of one module."""

    def __init__(self) -> None:
        self.recordings: list[_Recording] = []
        self.patience, self.misses = LEAST_PATIENCE, 0
        self.replays = self.attempts = 0
        self.reason: str | None = None

    def wait_longer(self) -> None:
        self.misses, self.patience = 0, min(self.patience * 4, MOST_PATIENCE)


class _Thread(threading.local):
    # Within a call that may yet be replayed whole, its parts are not worth recording.
    is_inside = False


_thread = _Thread()
_log = logging.getLogger(PACKAGE)
_histories: dict[int, dict[str, History]] = {}


def history_of(owner: Any, method: str) -> History:
    if (own := _histories.get(id(owner))) is None:
        own = _histories[id(owner)] = {}
        weakref.finalize(owner, _histories.pop, id(owner), None).atexit = False
    return own.get(method) or own.setdefault(method, History())


def forget_and_move(owner: Any, upstream: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """For ``_apply``. The recordings would keep the memory that a move is meant to free."""
    for history in _histories.get(id(owner), {}).values():
        history.recordings = []
    return upstream(*args, **kwargs)


def call(fix: Fix, owner: Any, method: str, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Do what ``run(*args, **kwargs)`` does, which is the method of ``owner`` that has this name."""
    if torch.compiler.is_compiling() or _thread.is_inside:
        return run(*args, **kwargs)
    history = history_of(owner, method)
    history.misses += 1
    if not history.recordings and history.misses <= history.patience:
        return run(*args, **kwargs) if history.reason else _run_whole(run, args, kwargs)
    try:
        if objection := surroundings.objection():
            raise NotReplayableError(objection)
        arguments = Arguments(args, kwargs)
    except NotReplayableError as error:
        history.misses = 0
        note_declined(fix.name, f"{_label(owner, method)} {error}")
        arguments = None
    if arguments is None:
        return _run_whole(run, args, kwargs)
    arguments.structure += type(owner), *surroundings.settings()
    recording = next((own for own in history.recordings if own.fits(arguments)), None)
    if recording is None:
        for own in history.recordings:
            own.idle += 1
        history.recordings = [own for own in history.recordings if own.idle < _LONGEST_IDLE]
    if recording is not None and recording.is_confirmed:
        try:
            result = recording.program.run(arguments)
        except Exception as error:  # the call itself raises it in its own words
            _log.debug("%s hands %s over", fix.name, _label(owner, method), exc_info=True)
            _note_failure(fix, _label(owner, method), history, recording, isinstance(error, DivergedError))
        else:
            _note_success(history, recording)
            return result
    elif (recording is not None or history.misses > history.patience) and not surroundings.is_profiled():
        return _record(fix, owner, method, history, recording, arguments, lambda: _run_whole(run, args, kwargs))
    return _run_whole(run, args, kwargs)


def _run_whole(run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    _thread.is_inside = True
    try:
        return run(*args, **kwargs)
    finally:
        _thread.is_inside = False


def _note_success(history: History, recording: _Recording) -> None:
    history.misses -= 1
    history.replays += 1
    recording.credit, recording.idle = min(recording.credit + 1, 8), 0
    if history.replays % _REPLAYS_THAT_PAY == 0:
        history.patience = max(history.patience // 2, LEAST_PATIENCE)
    if history.recordings[:1] != [recording]:
        history.recordings = [recording, *(own for own in history.recordings if own is not recording)]


def _note_failure(fix: Fix, label: str, history: History, recording: _Recording, has_diverged: bool) -> None:
    recording.credit -= 2
    if recording.credit <= 0:
        history.recordings = [own for own in history.recordings if own is not recording]
        if has_diverged:
            _decline(fix, history, f"{label} branches on its data")


def _record(
    fix: Fix,
    owner: Any,
    method: str,
    history: History,
    first: _Recording | None,
    arguments: Arguments,
    run: Callable[[], Any],
) -> Any:
    label = _label(owner, method)
    history.attempts += 1
    history.recordings = [own for own in history.recordings if own is not first]
    if first is None:
        if history.patience > LEAST_PATIENCE * 4 and history.recordings and not history.recordings[0].is_confirmed:
            names = history.recordings[0].footprint.changed_names()[:3]
            _decline(fix, history, f"{label} keeps changing, in {', '.join(names) or 'its input or its settings'}")
        history.wait_longer()
    try:
        footprint = Footprint(owner)
        if any(own.layout != torch.strided or own.is_nested for own in arguments.tensors):
            raise NotReplayableError("is given a tensor that is not dense")
    except Exception as error:
        _decline(fix, history, f"{label} {purity.reason_for(error)}")
        footprint = None
    if footprint is None:
        return run()
    layouts, outcome = layout_guard(arguments.tensors), Outcome(arguments)
    recorder = Recorder([*footprint.tensors, *arguments.tensors])
    with recorder.listening(), Watcher(footprint, recorder).watching():
        result = run()
    try:
        if recorder.refusal:
            raise NotReplayableError(recorder.refusal)
        if not footprint.seal() or not layouts(*arguments.tensors):
            raise NotReplayableError(f"changes {', '.join(footprint.changed_names()[:3]) or 'an object'} as it runs")
        program = Program(recorder, arguments, outcome, result, footprint)
        if first is not None and first.program.text != program.text:
            history.wait_longer()
            raise NotReplayableError("does something else each time, such as branching on its data")
    except Exception as error:
        _decline(fix, history, f"{label} {purity.reason_for(error)}")
        return result
    recording = _Recording(arguments.structure, layouts, footprint, program)
    history.recordings = [recording, *history.recordings][:MOST_RECORDINGS]
    if first is not None:
        recording.is_confirmed = True
        if last_declined.get(fix.name) == history.reason:
            last_declined.pop(fix.name, None)
        history.reason = None
        _log.debug("%s replays %s", fix.name, label)
    return result


def _decline(fix: Fix, history: History, reason: str) -> None:
    history.reason = reason
    note_declined(fix.name, reason)


def _label(owner: Any, method: str) -> str:
    return type(owner).__name__ if method == "__call__" else f"{type(owner).__name__}.{method.rpartition('.')[2]}"


def _each_history() -> list[History]:
    return [history for own in list(_histories.values()) for history in list(own.values())]


def _try_again() -> None:
    for history in _each_history():
        history.patience = LEAST_PATIENCE
    for name in expand("replaying"):
        last_declined.pop(name, None)


def _release_cycles(phase: str, facts: dict[str, int]) -> None:
    """A module that its own parts refer to dies only in a full collection, which its recordings would prevent."""
    if phase == "start" and facts["generation"] == 2:
        for history in _each_history():
            history.recordings = [own for own in history.recordings if not own.footprint.leads_back]


purity.on_declaring.append(_try_again)
gc.callbacks.append(_release_cycles)
