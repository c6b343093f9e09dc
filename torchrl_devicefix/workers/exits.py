"""Ending workers when the script ends. Python would wait for them, and they for orders."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from multiprocessing.util import Finalize
from typing import Any

GRACE_SECONDS = 5.0
# The higher goes first. multiprocessing closes its queues at 10.
SIGNALS, COLLECTORS, ENVS = 300, 200, 100

_registered: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def at_exit(owner: Any, end: Callable[[Any], object], priority: int) -> None:
    """Unlike ``atexit``, this runs just before the wait, also in a child process, and only in the owner's process."""
    if _registered.get(id(owner)) is not owner:
        _registered[id(owner)] = owner
        Finalize(owner, _end_if_alive, (weakref.ref(owner), end), exitpriority=priority)


def _end_if_alive(reference: weakref.ref[Any], end: Callable[[Any], object]) -> None:
    if (owner := reference()) is not None:
        end(owner)
