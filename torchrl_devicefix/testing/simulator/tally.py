"""Counts what a run does on the simulated devices, in all its processes, and notes the errors that end them.

Each process counts in a mapped file of its own, so the figures of a worker that is killed are not lost.
"""

from __future__ import annotations

import contextlib
import functools
import mmap
import os
import shutil
import struct
import sys
import tempfile
import threading
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, NamedTuple

from torchrl_devicefix.swap.inheritance import repeat_in_workers
from torchrl_devicefix.testing.simulator import children
from torchrl_devicefix.testing.simulator.verdicts import Verdict, judge

OPERATORS, UPLOADS, DOWNLOADS, _PEAK = range(4)
_FIGURES = struct.Struct("4Q")

_folder: str | None = None
_own: tuple[int, memoryview] | None = None


class Totals(NamedTuple):
    operators: int
    uploads: int
    downloads: int
    peak_bytes: int  # of one process on one GPU
    processes: int
    endings: set[Verdict]  # of the processes and threads that an error ended


def count(figure: int) -> None:
    if figures := _figures():
        figures[figure] += 1


def note_bytes_in_use(size: int) -> None:
    if (figures := _figures()) and size > figures[_PEAK]:
        figures[_PEAK] = size


def note_ending(error: BaseException) -> None:
    if _folder is not None:
        with contextlib.suppress(FileNotFoundError):  # a worker has outlived the run
            Path(_folder, judge(error).name).touch()


def is_counting() -> bool:
    return _folder is not None


def start() -> None:
    """Count in this process and its children."""
    join(tempfile.mkdtemp(prefix="torchrl-devicefix-"))


def join(folder: str | None) -> None:
    global _folder, _own
    if folder != _folder:
        _folder, _own = folder, None
        children.pass_on(tally=folder)
        repeat_in_workers(join, lambda: (_folder,))
        _watch_endings()


def finish() -> Totals:
    assert _folder is not None
    folder = Path(_folder)
    join(None)
    rows = [_FIGURES.unpack(data) for file in folder.glob("*.figures") if (data := file.read_bytes())]
    endings = {verdict for verdict in Verdict if (folder / verdict.name).exists()}
    shutil.rmtree(folder, ignore_errors=True)
    operators, uploads, downloads = (sum(row[figure] for row in rows) for figure in (OPERATORS, UPLOADS, DOWNLOADS))
    return Totals(operators, uploads, downloads, max((row[_PEAK] for row in rows), default=0), len(rows), endings)


def _figures() -> memoryview | None:
    global _own
    if _folder is None:
        return None
    if _own is None or _own[0] != os.getpid():
        try:
            descriptor, _ = tempfile.mkstemp(".figures", dir=_folder)
        except FileNotFoundError:  # a worker has outlived the run
            join(None)
            return None
        with open(descriptor, "r+b") as file:
            file.truncate(_FIGURES.size)
            _own = os.getpid(), memoryview(mmap.mmap(descriptor, _FIGURES.size)).cast("Q")
    return _own[1]


@functools.cache
def _watch_endings() -> None:
    """A launcher sees only that its child has failed, so the child says why."""
    show, show_for_thread, bootstrap = sys.excepthook, threading.excepthook, BaseProcess._bootstrap  # type: ignore[attr-defined]

    def note_and_show(kind: Any, error: BaseException, traceback: Any) -> None:
        note_ending(error)
        show(kind, error, traceback)

    def note_and_show_for_thread(ending: Any) -> None:
        note_ending(ending.exc_value)
        show_for_thread(ending)

    def bootstrap_and_note(process: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        run = process.run

        def run_and_note() -> None:
            __tracebackhide__ = True
            try:
                run()
            except BaseException as error:  # torch's spawn reports the error, and then exits
                if not isinstance(error, SystemExit) or error.code:
                    note_ending(error)
                raise

        process.run = run_and_note
        return bootstrap(process, *args, **kwargs)

    sys.excepthook, threading.excepthook = note_and_show, note_and_show_for_thread
    BaseProcess._bootstrap = bootstrap_and_note  # type: ignore[attr-defined]
