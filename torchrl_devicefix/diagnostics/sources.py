"""Whose code a file is, and how to name it."""

from __future__ import annotations

import functools
import os
import sysconfig
from pathlib import Path
from types import FrameType

_PLUGIN = Path(__file__).parents[1]
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))
_INSTALLED = ("site-packages", "dist-packages")
# These only carry out what their caller asked for.
_CARRIERS = (
    "python/",
    "torch/",
    "tensordict/",
    "torchrl_devicefix/diagnostics/",
    "torchrl_devicefix/devices/",
    "torchrl_devicefix/swap/",
    "torchrl_devicefix/testing/simulator/",
)

Place = tuple[str, int]


@functools.lru_cache(maxsize=4096)
def library_path(filename: str) -> str | None:
    """A library's file as its package knows it, such as ``torch/nn/init.py``. ``None`` for the user's own code."""
    path = Path(filename)
    for position, part in reversed(list(enumerate(path.parts))):
        if part in _INSTALLED:
            return "/".join(path.parts[position + 1 :])
    if path.is_relative_to(_PLUGIN):
        return path.relative_to(_PLUGIN.parent).as_posix()
    if path.is_relative_to(_STANDARD_LIBRARY):
        return f"python/{path.relative_to(_STANDARD_LIBRARY).as_posix()}"
    return f"python/{filename}" if filename.startswith("<frozen") else None


def source_line(filename: str, line: int) -> str:
    """``file.py:LINE``, with the file relative to its library or else to the working directory."""
    short = library_path(filename)
    if short is None:
        short = filename.removeprefix(os.path.join(os.getcwd(), ""))
    return f"{short}:{line}"


def calling_lines(frame: FrameType | None) -> tuple[Place | None, Place | None]:
    """The innermost line that asked for a transfer, and the innermost that is the user's."""
    asked = None
    while frame is not None:
        filename = frame.f_code.co_filename
        if asked is None and not _only_carries(filename):
            asked = filename, frame.f_lineno
        if library_path(filename) is None:
            return asked, (filename, frame.f_lineno)
        frame = frame.f_back
    return asked, None


@functools.lru_cache(maxsize=4096)
def _only_carries(filename: str) -> bool:
    return (library_path(filename) or "").startswith(_CARRIERS)
