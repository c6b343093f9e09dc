"""Reading one whole save while another process may be replacing it. Nothing here changes the folder."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from torchrl_devicefix.state.publishing import incoming
from torchrl_devicefix.state.transaction import transaction

_T = TypeVar("_T")
_ATTEMPTS_IN_PLACE = 2
_SECONDS_FOR_THE_MOVES = 0.05
# Every save of a Checkpoint, a buffer or a trainer writes one of these anew.
_INDEXES = ("manifest.json", "buffer_metadata.json", "state.json")


class _Replaced(Exception):
    pass


def read_whole(path: Path, read: Callable[[Path], _T], is_needed: Callable[[Path], bool] = lambda _: True) -> _T:
    """``read`` the save at ``path`` in a transaction, and again if a writer has replaced it meanwhile.

    It is given a temporary copy of the entries that ``is_needed`` accepts if the save is not all in place, or if the
    writer is faster than it.
    """
    attempts = 0
    while True:
        attempts += 1
        if incoming(path) is not None:
            time.sleep(_SECONDS_FOR_THE_MOVES)
        version = _index_stamp(path), _moves_left(path)
        with contextlib.suppress(_Replaced), contextlib.ExitStack() as stack:
            if version[1] is None and attempts <= _ATTEMPTS_IN_PLACE:
                with transaction():
                    return _unless_replaced(path, version, read, path)
            copy = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)), path.name)
            _unless_replaced(path, version, lambda to: _copy_save(path, to, is_needed), copy)
            with transaction():
                return read(copy)


def folder_with(folder: Path, name: str) -> Path:
    """Where the entry ``name`` of the save that counts is just now."""
    save = incoming(folder)
    return save.new if save is not None and (save.new / name).exists() else folder


def _unless_replaced(path: Path, version: object, work: Callable[[Path], _T], argument: Path) -> _T:
    def check() -> None:
        moves = _moves_left(path)  # before the index, so that no save fits between this look and the first
        if (_index_stamp(path), moves) != version:
            raise _Replaced

    try:
        result = work(argument)
    except Exception:
        check()
        raise
    check()
    return result


def _index_stamp(path: Path) -> list[object]:
    """Opening a file makes NFS ask the server. Times may be coarse and inodes are used again, so the content counts."""
    stamps: list[object] = []
    for file in [path / name for name in _INDEXES] if path.is_dir() else [path]:
        with contextlib.suppress(OSError), file.open("rb") as opened:
            status = os.fstat(opened.fileno())
            stamps += [status.st_ino, status.st_mtime_ns, status.st_size, opened.read(1 << 16)]
    return stamps


def _moves_left(folder: Path) -> tuple[Path, list[str]] | None:
    if (save := incoming(folder)) is None:
        return None
    return save.root, [name for name in save.moves if os.path.lexists(save.new / name)]


def _copy_save(path: Path, copy: Path, is_needed: Callable[[Path], bool]) -> None:
    save = incoming(path)
    moves = [Path(name) for name in save.moves if os.path.lexists(save.new / name)] if save else []
    replaced = {*moves, *map(Path, save.outdated if save else ())}

    def take(root: Path, entry: Path) -> None:
        if entry.parts and (entry.parts[0].startswith(".") or not is_needed(entry)):
            return
        if (root / entry).is_dir():
            (copy / entry).mkdir(parents=True, exist_ok=True)
            for inner in (entry / name for name in os.listdir(root / entry)):
                if root != path or inner not in replaced:
                    take(root, inner)
        else:
            (copy / entry).parent.mkdir(parents=True, exist_ok=True)
            try:
                os.link(root / entry, copy / entry)
            except OSError:  # another file system, or one without links
                shutil.copyfile(root / entry, copy / entry)

    take(path, Path())
    if save is not None:
        for entry in moves:
            take(save.new, entry)
