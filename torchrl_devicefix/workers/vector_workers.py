"""Calling a function in the workers of Gymnasium's AsyncVectorEnv."""

from __future__ import annotations

import ctypes
import functools
import pickle
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any

from torchrl_devicefix.swap.steering import OnUnpickle, frames_of, shadowed
from torchrl_devicefix.workers.gym_layers import is_gym, is_threaded

_METHOD = "_devicefix_call"
_SENDERS = ("reset_async", "step_async", "call_async", "set_attr")
_turns: weakref.WeakKeyDictionary[Any, threading.RLock] = weakref.WeakKeyDictionary()


def count(core: Any) -> int:
    """A custom worker need not answer calls, and a batch on threads has none."""
    answers = is_gym(core, ".vector", "AsyncVectorEnv", "gymnasium") and getattr(core, "worker", None) is None
    return core.num_envs if answers and not is_threaded(core) else 0


def call_if_idle(core: Any, function: Callable[..., Any], *arguments: Any) -> None:
    """Call it in each worker, provided that all are alive and this thread has left no call unfinished."""
    with _other_threads_held(core):
        if not core.closed and core._state.value == "default" and None not in core.parent_pipes:
            _exchange(core, function, [arguments] * core.num_envs)


def call_each(core: Any, function: Callable[..., Any], arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
    """Return ``function(env, *arguments[i])`` for each worker's env. An error is raised here, and they live on."""
    if not arguments:
        return []
    with _other_threads_held(core):
        return _exchange(core, function, arguments)


@contextmanager
def _other_threads_held(core: Any) -> Iterator[None]:
    """Two threads cannot both use the pipes. Let the others finish their call, and hold them before the next."""
    held, released = {threading.get_ident()}, threading.Event()

    def wait_then(name: str, *args: Any, **kwargs: Any) -> Any:
        held.add(threading.get_ident())
        released.wait()
        return getattr(core, name)(*args, **kwargs)

    gates = {name: functools.partial(wait_then, name) for name in _SENDERS}
    try:
        with _turns.setdefault(core, threading.RLock()), shadowed(core, **gates):
            while _threads_within(core) - held:
                time.sleep(0.001)
            yield
    finally:
        released.set()


def _threads_within(core: Any) -> set[int]:
    return {
        thread.ident or 0
        for thread in threading.enumerate()
        for frame in frames_of(thread.ident or 0)
        if frame.f_globals.get("__name__") == "gymnasium.vector.async_vector_env" and frame.f_locals.get("self") is core
    }


def _exchange(core: Any, function: Callable[..., Any], arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
    core._assert_is_running()
    if core._state.value != "default":
        raise RuntimeError("the vector env is in the middle of a call")
    # Its own ``call`` would send every worker the arguments of all.
    for pipe, own in zip(core.parent_pipes, arguments, strict=True):
        pipe.send(("_call", (_METHOD, (OnUnpickle(_install), pickle.dumps((function, own))), {})))
    core._state = type(core._state).WAITING_CALL
    answers = core.call_wait()
    for index, answer in enumerate(answers):
        if not isinstance(answer, bytes):
            raise ValueError(f"in worker {index}, {answer}")
    return list(map(pickle.loads, answers))


def read_autoreset() -> bool | None:
    """In a worker: whether it is to answer its next step with a reset. Only a local variable of its loop knows."""
    loop = _loop()
    return None if loop is None else bool(loop.f_locals["autoreset"])


def write_autoreset(value: bool | None) -> None:
    if value is not None and (loop := _loop()) is not None:
        loop.f_locals["autoreset"] = value
        if sys.version_info < (3, 13):  # until then, f_locals is a copy
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(loop), ctypes.c_int(0))


def _loop() -> FrameType | None:
    return next((frame.f_back for frame in frames_of() if frame.f_code is _receive.__code__), None)


def _install() -> None:
    """A worker can only be asked to call a method of its env. Unpickling the request gives it one."""
    setattr(sys.modules["gymnasium"].Env, _METHOD, _receive)


def _receive(env: Any, _: None, request: bytes) -> bytes | str:
    try:
        function, own = pickle.loads(request)
        return pickle.dumps(function(env, *own))
    except Exception as error:
        return str(error) or repr(error)
