"""The record of an Evaluator's env, for the times when the env is in use, not yet built, or closed."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torchrl_devicefix.state.guards import guard_attributes

Record = dict[str, Any]


@dataclass
class KeptRecord:
    """Attributes:
    is_due: It was loaded, and the env is yet to take it.
    is_kept_current: A trainer that saves may ask during an evaluation, so it is renewed after each.
    """

    record: Record | None = None
    is_due: bool = False
    is_kept_current: bool = False

    def make_due(self, record: Record) -> None:
        with _lock:
            guard_attributes(self, "record", "is_due")
            self.record, self.is_due = record, True

    def take_due(self) -> Record | None:
        with _lock:
            was_due, self.is_due = self.is_due, False
            return self.record if was_due else None

    def renew(self, read: Callable[[], Record | None]) -> None:
        record = None
        with contextlib.suppress(Exception):  # an env that cannot be saved can still be evaluated
            record = None if self.is_due else read()
        with _lock:
            if record is not None and not self.is_due:  # a load during the evaluation outranks it
                self.record = record


_lock = threading.Lock()  # a trainer's hook saves and loads while an evaluation runs
_of_backend: weakref.WeakKeyDictionary[Any, KeptRecord] = weakref.WeakKeyDictionary()


def kept_record_of(backend: Any) -> KeptRecord:
    return _of_backend.setdefault(backend, KeptRecord())
