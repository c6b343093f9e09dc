"""On a host with several GPUs, importing torchrl overwrites EGL_DEVICE_ID. This module imports no torch."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

_VARIABLE = "EGL_DEVICE_ID"
# Tells a worker that the value it inherits is torchrl's choice, so that torchrl goes on spreading workers over GPUs.
_CHOSEN_BY_TORCHRL = "TORCHRL_DEVICEFIX_DEFAULT_EGL_DEVICE_ID"


@contextlib.contextmanager
def keep_users_choice() -> Iterator[None]:
    before = os.environ.get(_VARIABLE)
    try:
        yield
    finally:
        if before is not None and before != os.environ.get(_CHOSEN_BY_TORCHRL):
            os.environ[_VARIABLE] = before
        elif _VARIABLE in os.environ:
            os.environ[_CHOSEN_BY_TORCHRL] = os.environ[_VARIABLE]
