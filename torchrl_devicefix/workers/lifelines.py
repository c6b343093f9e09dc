"""A line from a process to each of its workers. It tells them which signals to sit out, and ends them when it breaks.

A worker listens in a thread and sets the system's handler from there. A Python handler would have to be in place all
the time, and would keep a worker that is stuck in a simulator from ending.
"""

from __future__ import annotations

import _thread
import contextlib
import ctypes
import functools
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Collection, Iterator
from typing import Any

from torchrl_devicefix.swap.forks import after_fork
from torchrl_devicefix.swap.steering import shadowed

_ANSWER_SECONDS = 2.0
_ORPHAN_SECONDS = 1.0
# Where the targets of workers come from. torchrl keeps shared objects in multiprocessing's managers.
_LIBRARIES = ("torchrl.", "torchrl_devicefix.", "gymnasium.vector.", "gym.vector.", "multiprocessing.managers.")

_set_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(("PyOS_setsig", ctypes.pythonapi))
_get_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
# A C function that does nothing. Programs that an env starts would inherit SIG_IGN, and could never be terminated.
_SIT_OUT = ctypes.cast(ctypes.pythonapi.Py_IsInitialized, ctypes.c_void_p).value


class _Lines:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.to_workers: dict[Any, Any] = {}
        self.to_close: set[Any] = set()  # a forked child that kept them open would hide this process's end
        self.requests: dict[object, Collection[int]] = {}
        self.handlers: dict[int, int | None] = {}  # in a worker, those that it has put aside

    def signals(self) -> frozenset[int]:
        return frozenset(number for numbers in self.requests.values() for number in numbers)


_lines = _Lines()


def spare_workers(requester: object, signals: Collection[int]) -> None:
    """Have all workers, and theirs, sit these signals out until the same requester names none."""
    with _lines.lock:
        before = _lines.signals()
        _lines.requests[requester] = signals
        if not signals:
            del _lines.requests[requester]
        if _lines.signals() != before:
            _tell(list(_lines.to_workers.values()), _lines.signals())


def stop_sparing(process: Any) -> None:
    """Before its parent terminates it."""
    with _lines.lock:
        if _lines.signals() and process in _lines.to_workers:
            _tell([_lines.to_workers[process]], frozenset())


def stop_sparing_all() -> None:
    for requester in list(_lines.requests):
        spare_workers(requester, ())


@contextlib.contextmanager
def handlers_kept() -> Iterator[None]:
    """In a worker, handlers that the block sets take effect only once their signals are no longer sat out."""
    try:
        yield
    finally:
        for number in list(_lines.handlers):
            if (handler := _set_handler(number, _SIT_OUT)) != _SIT_OUT:
                _lines.handlers[number] = handler


def start(process: Any, upstream: Callable[[], None]) -> None:
    """Start a process, with a line if it is a library's worker that has none yet."""
    target = vars(process).get("_target")
    while isinstance(target, functools.partial):
        target = target.func
    is_worker = f"{getattr(target, '__module__', '')}.".startswith(_LIBRARIES) and not isinstance(target, _Listening)
    with _with_a_line(process) if is_worker else contextlib.nullcontext():
        upstream()


@contextlib.contextmanager
def _with_a_line(process: Any) -> Iterator[None]:
    with _lines.lock:
        # Not is_alive(), which would take the exit status from another thread that is waiting for it.
        for ended in [own for own, line in _lines.to_workers.items() if _is_broken(line)]:
            _lines.to_close.discard(line := _lines.to_workers.pop(ended))
            line.close()
        here, there = multiprocessing.Pipe()
        _lines.to_close.add(here)
        signals = _lines.signals()
    # A fork server would hand the mask on to every later process.
    method = process._start_method or multiprocessing.get_start_method(allow_none=True)
    with there, _held_back(() if method == "forkserver" else signals) as held:
        with shadowed(process, _target=_Listening(process._target, there, signals, held)):
            yield
        vars(process).pop("_target", None)  # as start() does
    with _lines.lock:
        _lines.to_workers[process] = here
        if _lines.signals() != signals:
            _tell([here], _lines.signals())


@contextlib.contextmanager
def _held_back(signals: Collection[int]) -> Iterator[set[int]]:
    """A worker inherits the mask, which covers the seconds in which it imports torch."""
    if not signals or not hasattr(signal, "pthread_sigmask"):
        yield set()
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    try:
        yield set(signals) - before
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _is_broken(line: Any) -> bool:
    try:
        while line.poll():
            line.recv()
    except (EOFError, OSError):
        return True
    return False


def _tell(lines: list[Any], signals: frozenset[int]) -> None:
    """A worker that does not answer in time still acts on it when it can."""
    message, deadline = (time.monotonic_ns(), signals), time.monotonic() + _ANSWER_SECONDS
    for line in lines:
        with contextlib.suppress(OSError):
            line.send(message)
    for line in lines:
        with contextlib.suppress(EOFError, OSError):
            while line.poll(max(0.0, deadline - time.monotonic())) and line.recv() != message:
                pass


class _Listening:
    """A worker's target."""

    def __init__(self, target: Callable[..., Any], line: Any, signals: frozenset[int], held: set[int]) -> None:
        self._target, self._line, self._signals, self._held = target, line, signals, held

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        _lines.to_close.add(self._line)
        _sit_out(self._signals)
        if self._held:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, self._held)
        _thread.start_new_thread(self._listen, ())  # unlisted, or an evaluation would take it for one that may draw
        return self._target(*args, **kwargs)

    def _listen(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                message = self._line.recv()
                _sit_out(message[1])
                self._line.send(message)
        _sit_out(frozenset())
        for number in (signal.SIGTERM, getattr(signal, "SIGKILL", signal.SIGTERM)):
            time.sleep(_ORPHAN_SECONDS)  # it may notice by itself, and tidy up
            os.kill(os.getpid(), number)


def _sit_out(signals: frozenset[int]) -> None:
    for number in _lines.handlers.keys() - signals:
        handler = _lines.handlers.pop(number)
        if _get_handler(number) == _SIT_OUT:  # else the env has set its own since
            _set_handler(number, handler)
    for number in signals - _lines.handlers.keys():
        _lines.handlers[number] = _set_handler(number, _SIT_OUT)
    spare_workers(_Listening, signals)


def _leave_the_parents_lines() -> None:
    global _lines
    inherited, _lines = _lines, _Lines()
    for line in inherited.to_close:
        with contextlib.suppress(OSError):
            line.close()
    for number, handler in inherited.handlers.items():
        _set_handler(number, handler)


after_fork(_leave_the_parents_lines)
