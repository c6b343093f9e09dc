"""The device guard, and how the error of a backward hook gets past it.

When a hook raises, autograd's stream guard asks for the device's type while Python's error is still pending, from a
destructor. A plain method fails then, which aborts the process. This one sets the error aside until the pass has ended.
"""

from __future__ import annotations

import ctypes
import functools
import threading
from typing import Any

import torch

_TYPE = torch._C._autograd.DeviceType.PrivateUse1
# After any call into Python's own API, ctypes raises the error that is pending.
_raise_pending_error = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyErr_Occurred", ctypes.pythonapi))
_set_aside = threading.local()


class DeviceGuard(torch._C._acc.DeviceGuard):
    __slots__ = ()  # a look-up that misses an instance's dict would report the pending error

    def type_(self) -> Any:
        __tracebackhide__ = True
        try:
            _raise_pending_error()
        except BaseException as error:
            _set_aside.error = error
        return _TYPE


def run_backward_in_the_callers_thread() -> None:
    """That is also where a hook's error is set aside, and raised again.

    The engine's own thread aborts the process if it is still dropping Python objects when the interpreter exits.
    """
    run_backward = torch.autograd.graph._engine_run_backward

    @functools.wraps(run_backward)
    def run(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        try:
            with torch.autograd.set_multithreading_enabled(False):
                return run_backward(*args, **kwargs)
        except SystemError:  # the engine has failed, and found no error to raise
            if "error" not in vars(_set_aside):
                raise
        raise vars(_set_aside).pop("error")

    torch.autograd._engine_run_backward = torch.autograd.graph._engine_run_backward = run
