"""Counts what a run does on the simulated devices, in all its processes.

Each process counts in a mapped file of its own, so the figures of a worker that is killed are not lost.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import struct
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from torchrl_devicefix.diagnostics.tables import counted
from torchrl_devicefix.swap.inheritance import repeat_in_workers

OPERATORS, UPLOADS, DOWNLOADS = range(3)
_FIGURES = struct.Struct("3Q")

_folder: str | None = None
_own: tuple[int, memoryview] | None = None


def count(figure: int) -> None:
    global _own
    if _folder is None:
        return
    if _own is None or _own[0] != os.getpid():
        try:
            descriptor, _ = tempfile.mkstemp(dir=_folder)
        except FileNotFoundError:  # a worker has outlived the run
            return _count_in(None)
        with open(descriptor, "r+b") as file:
            file.truncate(_FIGURES.size)
            _own = os.getpid(), memoryview(mmap.mmap(descriptor, _FIGURES.size)).cast("Q")
    _own[1][figure] += 1


@contextlib.contextmanager
def counting() -> Iterator[Callable[[], str]]:
    """Count in this process and its workers. The block gets a function that sums up in one line."""
    with tempfile.TemporaryDirectory(prefix="torchrl-devicefix-") as folder:
        _count_in(folder)
        repeat_in_workers(_count_in, lambda: (_folder,))
        try:
            yield lambda: _summary(Path(folder))
        finally:
            _count_in(None)


def _count_in(folder: str | None) -> None:
    global _folder, _own
    if folder != _folder:
        _folder, _own = folder, None


def _summary(folder: Path) -> str:
    rows = [_FIGURES.unpack(data) for file in folder.iterdir() if (data := file.read_bytes())]
    if not rows:
        return "Nothing ran on the simulated device, so nothing was checked."
    operators, uploads, downloads = map(sum, zip(*rows, strict=True))
    work = f"{counted(operators, 'operator')}, {counted(uploads, 'upload')} and {counted(downloads, 'download')}"
    return f"The simulated device ran {work}" + (f", in {len(rows)} processes." if len(rows) > 1 else ".")
