"""How far an Evaluator's env has got, for its own state and for that of its trainer hook."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torchrl.envs import EnvBase

from torchrl_devicefix.state import envelope
from torchrl_devicefix.state.components import guard_attributes
from torchrl_devicefix.state.env_snapshot import Snapshot, restore_env, snapshot_env


@dataclass
class Progress:
    """A snapshot from between two evaluations. The env itself may be in use, not yet built, or closed."""

    snapshot: Snapshot | None = None
    is_due: bool = False

    def resume(self, env: EnvBase) -> bool:
        """Say whether a loaded snapshot was waiting for the env."""
        was_due, self.is_due = self.is_due, False
        if was_due:
            restore_env(env, self.snapshot)
        return was_due

    def note(self, env: EnvBase) -> None:
        self.snapshot = None
        with contextlib.suppress(Exception):  # an env that cannot be saved can still be evaluated
            self.snapshot = snapshot_env(env)


_of_backend: weakref.WeakKeyDictionary[Any, Progress] = weakref.WeakKeyDictionary()


def progress_of(backend: Any) -> Progress:
    return _of_backend.setdefault(backend, Progress())


def save_progress(evaluator: Any, state: dict[str, Any]) -> dict[str, Any]:
    if (snapshot := progress_of(evaluator._backend).snapshot) is not None:
        envelope.add_record(state, {"env": snapshot}, "The evaluation env is left out of the state")
    return state


def load_progress(evaluator: Any, state: Mapping[str, Any], load_the_rest: Callable[[Any], object]) -> None:
    record = envelope.read_record(state, "evaluator")
    load_the_rest(state)
    if record is not None:
        progress = progress_of(evaluator._backend)
        guard_attributes(progress, "snapshot", "is_due")
        progress.snapshot, progress.is_due = record["env"], True
