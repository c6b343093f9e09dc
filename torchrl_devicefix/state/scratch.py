"""Hidden folders in which a save is put together, and the removal of those that a kill has left.

No lock tells who is alive, since locks are local to a node on some file systems and missing on others. A folder's name
says which process made it.
"""

from __future__ import annotations

import contextlib
import os
import re
import secrets
import shutil
import socket
import time
import zlib
from collections.abc import Iterator
from pathlib import Path

_PREFIX = ".devicefix-"
_OWNED = re.compile(rf"{re.escape(_PREFIX)}(?P<machine>[0-9a-f]{{8}})-(?P<pid>\d+)-[0-9a-f]{{8}}")
_DISCARDED = re.compile(rf"{re.escape(_PREFIX)}old-[0-9a-f]{{16}}|\..+\.delete-[0-9a-f]{{32}}")
_OF_STOCK = re.compile(r"\..+\.(stage|archive|saving)-[0-9a-f]{32}")
_ABANDONED_SECONDS = 24 * 3600


@contextlib.contextmanager
def scratch_in(home: Path) -> Iterator[Path]:
    """A new folder of this process, which goes when the block ends."""
    remove_remains(home)
    folder = home / f"{_PREFIX}{_machine()}-{os.getpid()}-{secrets.token_hex(4)}"
    folder.mkdir()
    try:
        yield folder
    finally:
        discard(folder, home)


def is_in_scratch(path: Path) -> bool:
    """Whether the path is part of a larger save, which is flushed and published as a whole."""
    return any(map(_OWNED.fullmatch, path.parts))


def discard(entry: Path, home: Path) -> None:
    """Take it away in one step, and delete what can be deleted. NFS keeps a file until its last reader closes it."""
    with contextlib.suppress(OSError):
        _delete(entry.rename(home / f"{_PREFIX}old-{secrets.token_hex(8)}"))


def remove_remains(home: Path) -> None:
    """Those of saves and rotations under any name. Other processes, here and on other machines, may be saving."""
    with contextlib.suppress(OSError):
        for name in os.listdir(home):
            if _DISCARDED.fullmatch(name):
                _delete(home / name)
            elif _is_abandoned(home / name):
                discard(home / name, home)


def _is_abandoned(entry: Path) -> bool:
    owner = _OWNED.fullmatch(entry.name)
    if owner and owner["machine"] == _machine() and _has_ended(int(owner["pid"])):
        return True
    if not (owner or _OF_STOCK.fullmatch(entry.name)):
        return False
    try:
        return all(time.time() - own.lstat().st_mtime > _ABANDONED_SECONDS for own in (entry, *entry.rglob("*")))
    except OSError:  # its owner is moving things
        return False


def _has_ended(pid: int) -> bool:
    if os.name != "posix":  # on Windows, signal 0 is Ctrl-C
        return False
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False


def _machine() -> str:
    """Equal where a process id means the same process. Containers may share a host name, or a kernel."""
    marks = [socket.gethostname()]
    with contextlib.suppress(OSError):
        marks += [Path("/proc/sys/kernel/random/boot_id").read_text(), os.readlink("/proc/self/ns/pid")]
    return f"{zlib.crc32(' '.join(marks).encode()):08x}"


def _delete(entry: Path) -> None:
    with contextlib.suppress(OSError):
        shutil.rmtree(entry, ignore_errors=True) if entry.is_dir() and not entry.is_symlink() else entry.unlink()
