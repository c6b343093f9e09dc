"""Which fixes have made this run's results differ from stock's.

A worker has no line to its parent that every launcher keeps. So it adds each new name to one temporary file, which the
first process of the job names and removes. A job whose workers have nothing to tell never makes that file.
"""

from __future__ import annotations

import contextlib
import secrets
import sys
import tempfile
from multiprocessing.util import Finalize
from pathlib import Path

from torchrl_devicefix.swap.catalogue import PACKAGE, Fix, all_fixes, name_of
from torchrl_devicefix.swap.forks import after_fork
from torchrl_devicefix.swap.inheritance import repeat_in_workers

# multiprocessing runs finalizers with a priority below 0 once the workers have ended, the higher first.
_REPORT, _CLEAN_UP = -10, -20

_here: set[str] = set()
_lineage = [secrets.token_hex(8)]  # a name for each process, from the job's first to this one


def changed_results(fix: Fix | str) -> None:
    """Call this where a fix has just given other results than stock would have, and stock would not have raised."""
    name = name_of(fix)
    if name not in _here and not _is_compiling():
        _here.add(name)
        if len(_lineage) > 1:
            with contextlib.suppress(OSError), _file().open("a") as file:
                file.write(f"{' '.join(_lineage)} {name}\n")


def is_unmarked(fix: Fix | str) -> bool:
    """Whether a comparison with stock's result is still worth its time."""
    return name_of(fix) not in _here and not _is_compiling()


def fixes_that_changed_results() -> set[str]:
    """In this process, and in those that it has started on this machine."""
    try:
        lines = [line.split() for line in _file().read_text().splitlines()]
    except OSError:
        lines = []
    return _here | {words[-1] for words in lines if _lineage[-1] in words[:-1]}


def report() -> str:
    names = fixes_that_changed_results()
    rows = sorted((name, fix.reason) for name, fix in all_fixes().items() if name in names)
    if not rows:
        return "torchrl-devicefix: no fix has made this run's results differ from stock's."
    width = max(len(name) for name, _ in rows)
    lines = (f"  {name:<{width}}  {reason}" for name, reason in rows)
    return "\n".join(["torchrl-devicefix: these fixes have made this run's results differ from stock's.", *lines])


def report_at_exit() -> None:
    """Print the report after the workers have ended, however the script ends."""
    Finalize(None, lambda: print(report(), file=sys.stderr), exitpriority=_REPORT)


def follow_workers() -> None:
    after_fork(lambda: _descend_from(_lineage))
    repeat_in_workers(_descend_from, lambda: (list(_lineage),))
    Finalize(None, _remove_file, exitpriority=_CLEAN_UP)


def _descend_from(lineage: list[str]) -> None:
    if lineage is _lineage or lineage != _lineage[:-1]:  # a spawned worker is told twice
        _lineage[:] = [*lineage, secrets.token_hex(8)]
        _here.clear()


def _file() -> Path:
    return Path(tempfile.gettempdir(), f"{PACKAGE}-{_lineage[0]}")


def _remove_file() -> None:
    if len(_lineage) == 1:
        with contextlib.suppress(OSError):
            _file().unlink()


def _is_compiling() -> bool:
    return "torch" in sys.modules and sys.modules["torch"].compiler.is_compiling()
