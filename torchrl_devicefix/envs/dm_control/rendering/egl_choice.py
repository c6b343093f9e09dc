"""torchrl names the rendering GPU in EGL_DEVICE_ID, and overwrites it on a host with several GPUs.

dm_control reads another variable. This module imports no torch.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

_VARIABLE = "EGL_DEVICE_ID"
# Tells a worker that the value it inherits is torchrl's choice, so that torchrl goes on spreading workers over GPUs.
_CHOSEN_BY_TORCHRL = "TORCHRL_DEVICEFIX_DEFAULT_EGL_DEVICE_ID"
_READ_BY_MUJOCO = "MUJOCO_EGL_DEVICE_ID"
# Tells a worker that the user did not set that one, so that the worker's own EGL_DEVICE_ID may replace it.
_PASSED_ON = "TORCHRL_DEVICEFIX_PASSED_EGL_DEVICE_ID"
_LAUNCH_ENVIRONMENT = Path("/proc/self/environ")
_import_was_watched = False


@contextlib.contextmanager
def keep_users_choice() -> Iterator[None]:
    global _import_was_watched
    _import_was_watched = True
    before = os.environ.get(_VARIABLE)
    pass_choice_on()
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


def pass_choice_on() -> None:
    """torchrl's own pick is left out: it has never had an effect, and EGL may not number the GPUs as torch does."""
    choice = os.environ.get(_VARIABLE, "").strip()
    is_users = choice and choice != os.environ.get(_CHOSEN_BY_TORCHRL)
    if is_users and os.environ.get(_READ_BY_MUJOCO) in (None, os.environ.get(_PASSED_ON)):
        os.environ[_READ_BY_MUJOCO] = os.environ[_PASSED_ON] = choice


def _put_back(before: str | None) -> None:
    if before is not None and before != os.environ.get(_CHOSEN_BY_TORCHRL):
        os.environ[_VARIABLE] = before
    elif _VARIABLE in os.environ:
        os.environ[_CHOSEN_BY_TORCHRL] = os.environ[_VARIABLE]
