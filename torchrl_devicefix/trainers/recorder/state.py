"""The recorder's state. Beside stock's entries it holds the env's workers and simulations."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

from torchrl.trainers import LogValidationReward

from torchrl_devicefix.state import envelope
from torchrl_devicefix.state.components import YES, guard_attributes
from torchrl_devicefix.state.env_snapshot import restore_env, snapshot_env
from torchrl_devicefix.state.statistics.borrowing import BORROWED
from torchrl_devicefix.state.transaction import held_to_the_end, on_success, transaction
from torchrl_devicefix.swap import Fix, Upstream, adds, fix
from torchrl_devicefix.swap.steering import shadowed
from torchrl_devicefix.trainers.recorder.environment import opened

FIX = Fix(
    "recorder.state",
    "A resumed recorder forgets its workers' statistics and repeats its first episodes; a failed load changes it.",
    remedy="Its state holds the env's workers and simulations, and loads whole or not at all.",
)


class RecorderState(LogValidationReward):
    _undoes_failed_loads = adds(FIX)(YES)

    @fix(FIX)
    def state_dict(self, upstream: Upstream) -> dict[str, Any]:
        with opened(self) as env:
            state = upstream()
            envelope.add_record(
                state,
                lambda: {"env": snapshot_env(env), "borrowed": vars(env).get(BORROWED, [])},
                "The evaluation env is saved only as stock saves it",
            )
        return state

    @fix(FIX)
    def load_state_dict(self, upstream: Upstream, state_dict: dict[str, Any]) -> None:
        record = envelope.read_record(state_dict, "recorder", "_count", "recorder_state_dict")
        with transaction(), held_to_the_end(opened(self)) as env:  # an undo needs the workers
            guard_attributes(self, "_count")
            loader = SimpleNamespace(load_state_dict=lambda state: restore_env(env, (record or {}).get("env"), state))
            with shadowed(self, environment=loader):
                upstream(state_dict)
            if record is not None:  # or training's statistics would pass for the env's own, and go stale
                on_success(vars(env).__setitem__, BORROWED, record.get("borrowed", []))
