"""The life of the recorder's env: built on first use, open while training runs, closed at its end."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from torchrl.envs import EnvBase
from torchrl.trainers import LogValidationReward

from torchrl_devicefix.evaluation.statistics.sources import update_statistics
from torchrl_devicefix.evaluation.streams import streams_left_alone
from torchrl_devicefix.state.env_snapshot import Outcome, Snapshot, restore_env, snapshot_env
from torchrl_devicefix.state.transaction import on_success
from torchrl_devicefix.workers.calls import has_lost_a_worker
from torchrl_devicefix.workers.nesting import batched_base

# Closed envs, each with a snapshot from before it was closed. Recorders may share an env.
_closed: weakref.WeakKeyDictionary[EnvBase, Any] = weakref.WeakKeyDictionary()


def check_environment(environment: object) -> None:
    if not callable(environment) and not _is_env(environment):
        raise TypeError(
            "The recorder needs environment=, an env or an EnvCreator, but got "
            f"{'None' if environment is None else 'a ' + type(environment).__name__}."
        )


def open_environment(recorder: LogValidationReward) -> EnvBase:
    """The recorder's env, built and started."""
    check_environment(recorder.environment)
    with streams_left_alone():
        if not _is_env(recorder.environment):
            built = recorder.environment()
            if not _is_env(built):
                raise TypeError(f"The recorder's environment= made a {type(built).__name__}, not an env.")
            recorder.environment = built
        env = recorder.environment
        workers_state = _closed.pop(env, None)
        if (batched := batched_base(env)) is not None and batched.is_closed:
            batched.start()
            if workers_state is not None:
                restore_env(batched, workers_state)
    return env


@contextmanager
def opened(recorder: LogValidationReward) -> Iterator[EnvBase]:
    """The env, for saving or loading. After training, that must leave no workers running."""
    was_closed = _is_env(recorder.environment) and recorder.environment in _closed
    if was_closed and batched_base(recorder.environment) is None:
        yield recorder.environment
        return
    try:
        yield open_environment(recorder)
    finally:
        if was_closed:
            close_environment(recorder)


def snapshot_of(env: EnvBase) -> Snapshot:
    """What closing does to an env is no progress."""
    return _closed.get(env) or snapshot_env(env)


def load_into(env: EnvBase, snapshot: Snapshot | None, state: Any) -> Outcome:
    if _closed.get(env):
        on_success(_closed.__setitem__, env, snapshot)
    return restore_env(env, snapshot, state)


def close_environment(recorder: LogValidationReward) -> None:
    env = recorder.environment
    if not _is_env(env) or env in _closed:
        return
    batched = batched_base(env)
    if batched is not None and batched.is_closed:
        return
    if has_lost_a_worker(batched):
        with suppress(RuntimeError):  # it ends the other workers, then raises the error that is already on its way
            env.close()
        return
    with streams_left_alone():
        try:
            if sys.exc_info()[0] is None:  # for evaluations after training, when the collector is gone
                copy_statistics(recorder)
            _closed[env] = None
            with suppress(Exception):  # an env that cannot be saved can still be closed
                _closed[env] = snapshot_env(env) if batched is None else snapshot_env(batched, whole=True)
        finally:
            env.close()


def copy_statistics(recorder: LogValidationReward) -> None:
    """Bring the open env up to date with training."""
    with streams_left_alone(recorder.environment.device):
        update_statistics(recorder, recorder.environment)


def _is_env(candidate: object) -> bool:
    """Whether this is an env, as opposed to something that makes one."""
    return hasattr(candidate, "rollout") and not isinstance(candidate, type)
