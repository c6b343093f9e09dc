"""On a host with several GPUs, importing torchrl overwrites EGL_DEVICE_ID. This module imports no torch."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

_VARIABLE = "EGL_DEVICE_ID"
# Tells a worker that the value it inherits is torchrl's choice, so that torchrl goes on spreading workers over GPUs.
_CHOSEN_BY_TORCHRL = "TORCHRL_DEVICEFIX_DEFAULT_EGL_DEVICE_ID"
_LAUNCH_ENVIRONMENT = Path("/proc/self/environ")
_import_was_watched = False


@contextlib.contextmanager
def keep_users_choice() -> Iterator[None]:
    global _import_was_watched
    _import_was_watched = True
    before = os.environ.get(_VARIABLE)
    try:
        yield
    finally:
        _put_back(before)


def recover_users_choice(spare_gpus: int) -> None:
    """After an import of torchrl that came before the plugin's, go back to the value that Python started with."""
    if _import_was_watched or not spare_gpus or os.environ.get(_VARIABLE) != str(1 + os.getpid() % spare_gpus):
        return
    with contextlib.suppress(OSError):  # Linux has the file, and only Linux has EGL
        entries = (os.fsdecode(entry).partition("=") for entry in _LAUNCH_ENVIRONMENT.read_bytes().split(b"\0"))
        _put_back(next((value for name, _, value in entries if name == _VARIABLE), None))


def _put_back(before: str | None) -> None:
    if before is not None and before != os.environ.get(_CHOSEN_BY_TORCHRL):
        os.environ[_VARIABLE] = before
    elif _VARIABLE in os.environ:
        os.environ[_CHOSEN_BY_TORCHRL] = os.environ[_VARIABLE]
