"""The life of the recorder's env: built on first use, open while training runs, closed at its end."""

from __future__ import annotations

import weakref
from typing import Any

from torchrl.envs import EnvBase
from torchrl.trainers import LogValidationReward

from torchrl_devicefix.placement.batched import batched_base
from torchrl_devicefix.placement.process_state import process_state_kept

# Closed envs, each with the state of the workers that ended with it. Recorders may share an env.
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
    with process_state_kept():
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
                batched.load_state_dict(workers_state)
    return env


def is_closed(recorder: LogValidationReward) -> bool:
    """Whether the end of training has closed the env."""
    return _is_env(recorder.environment) and recorder.environment in _closed


def close_environment(recorder: LogValidationReward) -> None:
    env = recorder.environment
    if not _is_env(env) or env in _closed:
        return
    batched = batched_base(env)
    if batched is not None and batched.is_closed:
        return
    with process_state_kept():
        try:
            _closed[env] = None if batched is None else batched.state_dict()
        finally:
            env.close()


def _is_env(candidate: object) -> bool:
    """Whether this is an env, as opposed to something that makes one."""
    return hasattr(candidate, "rollout") and not isinstance(candidate, type)
