"""How far an Evaluator's env has got, for its own state and for that of its trainer hook."""

from __future__ import annotations

import contextlib
import threading
import warnings
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torchrl_devicefix.state import envelope
from torchrl_devicefix.state.components import guard_attributes
from torchrl_devicefix.state.env_snapshot import Snapshot


@dataclass
class Progress:
    """A snapshot from between two evaluations. The env itself may be in use, not yet built, or closed."""

    snapshot: Snapshot | None = None
    is_due: bool = False

    def take_due(self) -> Snapshot | None:
        """A loaded snapshot that was waiting for the env."""
        with _lock:
            was_due, self.is_due = self.is_due, False
            return self.snapshot if was_due else None

    def note(self, take: Callable[[], Snapshot | None]) -> None:
        snapshot = None
        with contextlib.suppress(Exception):  # an env that cannot be saved can still be evaluated
            snapshot = take()
        with _lock:
            if not self.is_due:  # a load during the evaluation outranks it
                self.snapshot = snapshot


_lock = threading.Lock()  # a trainer's hook saves and loads while an evaluation runs
_of_backend: weakref.WeakKeyDictionary[Any, Progress] = weakref.WeakKeyDictionary()


def progress_of(backend: Any) -> Progress:
    return _of_backend.setdefault(backend, Progress())


def save_progress(evaluator: Any, state: dict[str, Any]) -> dict[str, Any]:
    if (snapshot := progress_of(evaluator._backend).snapshot) is not None:
        envelope.add_record(state, lambda: {"env": snapshot}, "The evaluation env is left out of the state")
    return state


def load_progress(evaluator: Any, state: Mapping[str, Any], load_the_rest: Callable[[Any], object]) -> None:
    record = envelope.read_record(state, "evaluator")
    load_the_rest(state)
    if record is not None:
        progress = progress_of(evaluator._backend)
        guard_attributes(progress, "snapshot", "is_due")
        if _is_of_a_collector(record["env"]) != getattr(evaluator._backend, "_use_multi_collector", False):
            warnings.warn("The evaluation env starts afresh, since it was saved with another backend.", stacklevel=4)
            return
        with _lock:
            progress.snapshot, progress.is_due = record["env"], True


def _is_of_a_collector(snapshot: Snapshot) -> bool:
    """The process backend's collector runs on from one evaluation to the next, so its env alone is not enough."""
    return "collector" in snapshot
