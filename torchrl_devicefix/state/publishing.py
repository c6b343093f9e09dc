"""Replacing a save in one step, with no lock, on any file system that can rename.

No rename replaces a folder that holds files. So a writer renames its finished save to ``.incoming`` in that folder, and
from then on the save counts. Its entries are then moved into place, each by a rename that can succeed only once. A
writer that finds ``.incoming`` taken finishes those moves first, whether their owner is slow or dead.
"""

from __future__ import annotations

import contextlib
import errno
import itertools
import json
import os
import secrets
import shutil
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from torchrl_devicefix.state import envelope
from torchrl_devicefix.state.flushing import flush, flush_all, flush_tree
from torchrl_devicefix.state.scratch import discard, remove_remains, scratch_in

_INCOMING, _PLAN = ".incoming", "plan.json"
# Of two saves in .incoming, the one whose name is last counts.
_FALLBACK, _NEW = "0-", "1-"
_IN_USE_ON_WINDOWS = (5, 32)
_PATIENCE_SECONDS = 30


class Incoming(NamedTuple):
    """A save that counts, and is not all in place. ``moves`` and ``outdated`` are paths within the folder."""

    root: Path
    new: Path
    moves: list[str]
    outdated: list[str]


class Stage:
    """Where a save is written. ``path`` does not exist yet."""

    def __init__(self, scratch: Path, kind: str = _NEW) -> None:
        self._home, self._root = scratch.parent, scratch / kind / f"{kind}{secrets.token_hex(8)}"
        (self._root / "old").mkdir(parents=True)
        self.path = self._root / "new"

    def replace(self, target: Path) -> None:
        """Put the file or the folder in the place of ``target``. Hidden entries of a folder stay."""
        if not self._take_the_place_of(target):
            moves = sorted(os.listdir(self.path))
            self._commit(target, moves, [own.name for own in target.glob("[!.]*") if own.name not in moves])
            finish(target, self._home)

    def merge(self, folder: Path, outdated: Iterable[str] = (), fallback: Path | None = None) -> None:
        """Put each file in its place in the folder, whose others stay unless they are ``outdated``."""
        if not self._take_the_place_of(folder):
            leaves = (own for own in self.path.rglob("*") if not (own.is_dir() and any(own.iterdir())))
            moves = sorted(own.relative_to(self.path).as_posix() for own in leaves)
            moves = [own for own in moves if not ((self.path / own).is_dir() and (folder / own).is_dir())]
            self._commit(folder, moves, sorted(set(outdated) - set(moves)), fallback)
            finish(folder, self._home)

    def _take_the_place_of(self, target: Path) -> bool:
        """Flush the save, and publish it by one rename if there is no folder in the way."""
        if not (self._root / "old").is_dir():  # the writer may have made the folders anew, and gone on
            raise OSError(f"The save to {target} stood still for a day, and another process has removed its files.")
        flush_tree(self.path)
        if target.is_dir() and self.path.is_dir():
            return False
        try:
            _rename(self.path, target)
        except OSError:
            if not (target.is_dir() and self.path.is_dir()):  # else another writer came first
                raise
            return False
        flush(target.parent)
        return True

    def _commit(self, folder: Path, moves: list[str], outdated: list[str], fallback: Path | None = None) -> None:
        (self._root / _PLAN).write_text(json.dumps(envelope.stamp(moves=moves, outdated=outdated)))
        flush_all([self._root / _PLAN, self._root, self._root.parent])
        if fallback is not None and fallback.exists():
            with contextlib.suppress(FileNotFoundError):
                _rename(self._root, fallback.with_name(self._root.name))
                return flush(fallback.parent)
        while True:
            finish(folder, self._home)
            try:
                os.rename(self._root.parent, folder / _INCOMING)
                return flush(folder)
            except OSError as error:
                if error.errno not in (errno.EEXIST, errno.ENOTEMPTY):
                    raise


@contextlib.contextmanager
def staged(home: Path) -> Iterator[Stage]:
    """A stage in the folder ``home``, which must be on the file system of the save."""
    with scratch_in(home) as scratch:
        yield Stage(scratch)


@contextlib.contextmanager
def merged_into(
    folder: Path, outdated: Callable[[Path], Iterable[str]], in_place: Collection[str] = ()
) -> Iterator[Path]:
    """A place to write files that join those of ``folder`` unless the block raises. ``outdated`` is given that place.

    The block writes the subfolders ``in_place`` in ``folder`` itself. Until it ends, copies of them count.
    """
    if in_place:
        folder.mkdir(exist_ok=True)
    if has_folder := folder.is_dir():
        remove_remains(folder.parent)  # of a first save
    with scratch_in(home := folder if has_folder else folder.parent) as scratch:
        stage, fallback = Stage(scratch), _keep_copies(scratch, folder, in_place) if in_place else None
        try:
            yield stage.path
            for name in in_place:
                flush_tree(folder / name)
            stage.merge(folder, outdated(stage.path), fallback)
        except BaseException:
            if fallback is not None:
                with contextlib.suppress(OSError):
                    finish(folder, home)
            raise


def _keep_copies(scratch: Path, folder: Path, names: Collection[str]) -> Path:
    finish(folder, folder)
    copies, present = Stage(scratch, _FALLBACK), [name for name in names if (folder / name).is_dir()]
    for name in present:
        shutil.copytree(folder / name, copies.path / name, symlinks=True)
    flush_tree(copies.path)
    copies._commit(folder, present, [])
    return folder / _INCOMING / copies._root.name


def incoming(folder: Path) -> Incoming | None:
    while names := _names_in(folder / _INCOMING):
        root = folder / _INCOMING / names[-1]
        try:
            plan = json.loads((root / _PLAN).read_text())
        except OSError:
            if _names_in(folder / _INCOMING) == names:
                raise
        else:
            return Incoming(root, root / "new", envelope.checked(plan, "save", "moves"), plan["outdated"])
    return _of_release_0_2(folder / ".ready")


def _of_release_0_2(root: Path) -> Incoming | None:
    """It kept the entries themselves there, and an empty file for each outdated one."""
    if not os.path.isdir(root):
        return None
    names = [name for name in _names_in(root) if not name.startswith(".") and name != "old"]
    outdated = [name.removesuffix(".gone") for name in names if name.endswith(".gone")]
    return Incoming(root, root, [name for name in names if not name.endswith(".gone")], outdated)


def finish(folder: Path, home: Path) -> None:
    """Put an incoming save in place. Only writers call this, and any number of them may at once."""
    for superseded in _names_in(folder / _INCOMING)[:-1]:
        discard(folder / _INCOMING / superseded, home)
    if (save := incoming(folder)) is not None:
        with contextlib.suppress(FileNotFoundError):  # another writer has finished it
            (save.root / "old").mkdir(exist_ok=True)
        for number, name in enumerate((*save.outdated, *save.moves)):
            aside = save.root / "old" / str(number)
            try:
                _move_in(save.new / name, folder / name, aside, is_outdated=number < len(save.outdated))
            except OSError:
                if os.path.lexists(save.new / name):
                    raise
        flush_all(list({folder, *(folder / parent for name in save.moves for parent in Path(name).parents)}))
        with contextlib.suppress(FileNotFoundError):
            _rename(save.root, retired := home / f".{save.root.name}.delete-{secrets.token_hex(16)}")
            discard(retired, home)
    with contextlib.suppress(OSError):  # only if it is empty
        (folder / _INCOMING).rmdir()


def _move_in(source: Path, target: Path, aside: Path, is_outdated: bool) -> None:
    if is_outdated:
        return _rename(target, aside)
    if source.is_dir():
        with contextlib.suppress(OSError):  # there is none, or it has been moved
            _rename(target, aside)
        with contextlib.suppress(FileExistsError, NotADirectoryError):
            # Now that this is not empty, a slower writer cannot move the new folder here.
            aside.mkdir(exist_ok=True)
            (aside / ".taken").touch()
    if not target.parent.is_dir():
        target.parent.mkdir(parents=True, exist_ok=True)
    return _rename(source, target)


def _rename(source: Path, target: Path) -> None:
    """Windows refuses while a reader has the file open."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    for attempt in itertools.count(1):
        try:
            return os.replace(source, target)
        except PermissionError as error:
            in_use = getattr(error, "winerror", None) in _IN_USE_ON_WINDOWS and not target.is_dir()
            if not in_use or time.monotonic() > deadline:
                raise
        time.sleep(min(0.001 * attempt, 0.1))


def _names_in(folder: Path) -> list[str]:
    try:
        return sorted(name for name in os.listdir(folder) if not name.startswith("."))
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ESTALE):
            raise
        return []
