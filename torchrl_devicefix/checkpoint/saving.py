"""A save that is killed never costs the checkpoint that it was to replace."""

from __future__ import annotations

import contextlib
import shutil
import uuid
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from torchrl.checkpoint import Checkpoint

from torchrl_devicefix.state.files import publish, settle
from torchrl_devicefix.swap import Fix, Upstream, fix

FIX = Fix(
    "checkpoint.saving",
    "A kill or Ctrl-C while a Checkpoint replaces an earlier one can leave neither.",
    remedy="One of the two is always whole, and the next save removes what a killed one left.",
)

_HEX = "[0-9a-f]" * 32


class _Saving(Checkpoint):
    @fix(FIX)
    def save(self, upstream: Upstream, path: str | Path, **options: Any) -> Any:
        destination = self._local_path(path)
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError, NotImplementedError):  # a file system without locks keeps the remains
                _remove_remains(destination.parent)
                # Its lock shows that the save is alive. The kernel lets go of it at a kill.
                mark = destination.with_name(f".{destination.name}.saving-{uuid.uuid4().hex}")
                stack.callback(_remove, mark)
                stack.enter_context(FileLock(mark))
            return upstream(path, **options)

    @fix(FIX)
    def _publish_path(upstream: Any, source: Any, destination: Path) -> None:  # type: ignore[misc]
        if source.is_file() and not destination.is_dir():
            source.replace(destination)
        elif source.is_dir() and destination.is_dir() and not destination.is_symlink():
            publish(source, destination, outdated=[entry.name for entry in destination.glob("[!.]*")])
        else:
            upstream(source, destination)

    @fix(FIX)
    def manifest(cls, upstream: Upstream, path: str | Path) -> dict[str, Any]:
        settle(cls._local_path(path))  # every read starts here
        return upstream(path)


def _remove_remains(folder: Path) -> None:
    """Those of killed saves, under any name, since a rotation never uses one twice. Other processes may be saving."""
    remains = [entry for kind in ("stage", "archive") for entry in folder.glob(f".*.{kind}-{_HEX}")]
    marks = {mark: _is_held(mark) for mark in folder.glob(f".*.saving-{_HEX}")}
    live, killed = ({mark.stem for mark, held in marks.items() if held is wanted} for wanted in (True, False))
    for entry in (*remains, *marks):
        if entry.stem in killed - live:
            _remove(entry)


def _is_held(mark: Path) -> bool:
    try:
        with FileLock(mark, blocking=False):
            return False
    except Timeout:
        return True


def _remove(entry: Path) -> None:
    with contextlib.suppress(OSError):
        shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
