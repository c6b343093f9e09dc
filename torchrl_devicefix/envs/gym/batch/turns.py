"""One caller at a time, as a worker takes one message at a time. Another thread may save while the script steps."""

from __future__ import annotations

import threading


class Turns:
    """A context that waits for any other thread to leave it."""

    def __init__(self) -> None:
        self._lock, self._depth = threading.RLock(), 0

    def __enter__(self) -> bool:
        """Whether this thread is within a call already, as a signal's handler may be."""
        self._lock.acquire()
        self._depth += 1
        return self._depth > 1

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        self._lock.release()
