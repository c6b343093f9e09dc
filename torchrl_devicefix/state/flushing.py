"""Getting what was written onto the disk."""

from __future__ import annotations

import errno
import os
import threading
from collections.abc import Sequence
from pathlib import Path

_THREADS = 8  # a journal commits at once what several wait for, and a file server answers several at once
_CANNOT = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EBADF, errno.EACCES, errno.ENOENT)


def flush(path: str | Path) -> None:
    """A file, or the names in a folder. Windows flushes no folder, and a file only if it is open for writing."""
    try:
        descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in _CANNOT:  # a full disk may show only here
            raise


def flush_tree(root: Path) -> None:
    paths = [str(root)]
    for folder, folders, files in os.walk(root):
        paths += [os.path.join(folder, name) for name in folders]
        paths += filter(os.path.isfile, (os.path.join(folder, name) for name in files))
    flush_all(paths)


def flush_all(paths: Sequence[str | Path]) -> None:
    left, errors = list(paths), list[OSError]()

    def work() -> None:
        try:
            while not errors:
                flush(left.pop())
        except IndexError:
            pass
        except OSError as error:
            errors.append(error)

    # Not an executor, which takes no work once Python is exiting: scripts save in atexit handlers.
    helpers = []
    for _ in range(min(_THREADS, len(left) // 4)):
        helper = threading.Thread(target=work)
        try:
            helper.start()
        except RuntimeError:
            break
        helpers.append(helper)
    work()
    for helper in helpers:
        helper.join()
    if errors:
        raise errors[0]
