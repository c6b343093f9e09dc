"""The recorder's state. Beside stock's entries it holds the env's workers and simulations."""

from __future__ import annotations

import warnings
from types import SimpleNamespace
from typing import Any

from torchrl.envs import EnvBase
from torchrl.trainers import LogValidationReward

from torchrl_devicefix.placement import packed_record
from torchrl_devicefix.placement.env_snapshot import load_env_state_dict, restore_env, snapshot_env
from torchrl_devicefix.placement.shadowing import shadowed
from torchrl_devicefix.swap import Upstream, fix
from torchrl_devicefix.trainers.recorder.environment import opened

VERSION = 1


class RecorderState(LogValidationReward):
    @fix("recorder.state")
    def state_dict(self, upstream: Upstream) -> dict[str, Any]:
        with opened(self) as env:
            state = upstream()
            try:
                state[packed_record.KEY] = packed_record.pack({"env": snapshot_env(env)}, VERSION)
            except packed_record.UnsafeRecordError as error:
                warnings.warn(f"The evaluation env is saved only as stock saves it, because {error}.", stacklevel=3)
        return state

    @fix("recorder.state")
    def load_state_dict(self, upstream: Upstream, state_dict: dict[str, Any]) -> None:
        if missing := [key for key in ("_count", "recorder_state_dict") if key not in state_dict]:
            raise KeyError(f"This is not the state of a recorder: it lacks {' and '.join(missing)}.")
        record = packed_record.unpack(state_dict, VERSION, "recorder")
        with opened(self) as env:
            count, before = vars(self)["_count"], snapshot_env(env)
            # A ParallelEnv's own method loses its workers over a state that does not fit.
            loader = SimpleNamespace(load_state_dict=lambda state: load_env_state_dict(env, state, {}))
            try:
                if record is not None:
                    _restore_if_it_fits(env, record["env"], before)
                with shadowed(self, environment=loader):
                    upstream(state_dict)
            except Exception:
                self._count = count
                restore_env(env, before)
                raise


def _restore_if_it_fits(env: EnvBase, saved: dict[str, Any], before: dict[str, Any]) -> None:
    """A resumed run may evaluate on another env, such as one with more workers. Stock allows that."""
    try:
        restore_env(env, saved)
    except (ValueError, RuntimeError) as error:
        restore_env(env, before)
        warnings.warn(f"The evaluation env is not the one that was saved, and starts anew: {error}", stacklevel=4)
