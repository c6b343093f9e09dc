"""The recorder's state. Beside stock's entries it holds the env's workers and simulations."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

from torchrl.trainers import LogValidationReward

from torchrl_devicefix.evaluation.recorder.environment import load_into, opened, snapshot_of
from torchrl_devicefix.evaluation.statistics.borrowing import BORROWED
from torchrl_devicefix.evaluation.streams import streams_of
from torchrl_devicefix.state import envelope, resume_warning
from torchrl_devicefix.state.env_snapshot import obstacles
from torchrl_devicefix.state.stateful import YES, guard_attributes
from torchrl_devicefix.state.transaction import held_to_the_end, on_success, transaction
from torchrl_devicefix.swap import Fix, Upstream, adds, changed_results, fix
from torchrl_devicefix.swap.steering import shadowed

FIX = Fix(
    "recorder.state",
    "A resumed recorder forgets its workers' statistics and repeats its first episodes; a failed load changes it.",
    remedy="Its state holds the env's workers and simulations, and loads whole or not at all.",
    after="torchrl.trainers",
)


class RecorderState(LogValidationReward):
    _undoes_failed_loads = adds(FIX)(YES)

    @fix(FIX)
    def state_dict(self, upstream: Upstream) -> dict[str, Any]:
        with opened(self) as env:
            state = upstream()
            reasons: list[str] = []

            def record() -> dict[str, Any]:
                reasons.extend(obstacles(snapshot := snapshot_of(env)))
                return {"env": snapshot, "borrowed": vars(env).get(BORROWED, []), "random": streams_of(self).states}

            envelope.add_record(state, record, "The evaluation env is saved only as stock saves it")
        resume_warning.warn_at_save(self, reasons)
        return state

    @fix(FIX)
    def load_state_dict(self, upstream: Upstream, state_dict: dict[str, Any]) -> None:
        record = envelope.read_record(state_dict, "recorder", "_count", "recorder_state_dict")
        with transaction(), held_to_the_end(opened(self)) as env:  # an undo needs the workers
            guard_attributes(self, "_count")

            def load_env(state: Any) -> None:
                if not load_into(env, (record or {}).get("env"), state).another_run and record is not None:
                    streams_of(self).load_state_dict(record.get("random", {}))
                    on_success(changed_results, FIX)

            with shadowed(self, environment=SimpleNamespace(load_state_dict=load_env)):
                upstream(state_dict)
            if record is not None:  # or training's statistics would pass for the env's own, and go stale
                on_success(vars(env).__setitem__, BORROWED, record.get("borrowed", []))
