"""Calling a function in the workers of Gymnasium's AsyncVectorEnv."""

from __future__ import annotations

import ctypes
import inspect
import pickle
import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

from torchrl_devicefix.swap.steering import OnUnpickle
from torchrl_devicefix.workers.gym_layers import is_gym

_METHOD = "_devicefix_call"


def count(core: Any) -> int:
    """A custom worker need not answer calls."""
    answers = is_gym(core, ".vector", "AsyncVectorEnv", "gymnasium") and getattr(core, "worker", None) is None
    return core.num_envs if answers else 0


def is_idle(core: Any) -> bool:
    """Whether all its workers are alive and wait for a call."""
    return not core.closed and core._state.value == "default" and None not in core.parent_pipes


def call_each(core: Any, function: Callable[..., Any], arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
    """Return ``function(env, *arguments[i])`` for each worker's env. An error is raised here, and they live on."""
    if not arguments:
        return []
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
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not _receive.__code__:
        frame = frame.f_back
    return None if frame is None else frame.f_back


def _install() -> None:
    """A worker can only be asked to call a method of its env. Unpickling the request gives it one."""
    setattr(sys.modules["gymnasium"].Env, _METHOD, _receive)


def _receive(env: Any, _: None, request: bytes) -> bytes | str:
    try:
        function, own = pickle.loads(request)
        return pickle.dumps(function(env, *own))
    except Exception as error:
        return str(error) or repr(error)
