"""The collector in the process of an Evaluator with ``backend="process"``."""

from __future__ import annotations

import contextlib
import warnings
from typing import Any

from torchrl.collectors import Collector
from torchrl.envs import EnvBase, VecNorm, VecNormV2

from torchrl_devicefix.evaluation.isolation import evaluating
from torchrl_devicefix.evaluation.rollouts import missing_for_memory
from torchrl_devicefix.evaluation.statistics.borrowing import BORROWED
from torchrl_devicefix.evaluation.statistics.sources import Statistics, give_statistics
from torchrl_devicefix.evaluation.videos import dump_videos
from torchrl_devicefix.state.env_snapshot import Snapshot
from torchrl_devicefix.state.host_copies import copy_state
from torchrl_devicefix.state.pending_trajectories import PendingTrajectories, forget
from torchrl_devicefix.state.stateful import load_parts
from torchrl_devicefix.state.transaction import transaction
from torchrl_devicefix.state.worker_loads import load_in_workers
from torchrl_devicefix.swap.steering import shadowed
from torchrl_devicefix.workers.calls import call_in_workers


class WorkerCollector(Collector):
    """Its constructor resets the env and runs the policy, which is already a part of the evaluation."""

    env: Any
    _auto_register_policy_transforms: bool | None

    def __init__(self, statistics: Statistics | None, *args: Any, **kwargs: Any) -> None:
        self._first_statistics = statistics
        super().__init__(*args, **kwargs)

    def _init_env(self, create_env_fn: Any, create_env_kwargs: Any) -> EnvBase:
        env = super()._init_env(create_env_fn, create_env_kwargs)
        give_statistics(env, self._first_statistics)
        self._first_borrowers = vars(env).get(BORROWED, [])
        return env

    def _maybe_setup_policy_env_transforms(self, env: EnvBase, policy: Any) -> EnvBase:
        if self._auto_register_policy_transforms is None:
            self._auto_register_policy_transforms = bool(missing_for_memory(env, policy))
        return super()._maybe_setup_policy_env_transforms(env, policy)

    def _make_carrier(self) -> None:
        vars(self.env)[BORROWED] = self._first_borrowers  # it may be a new wrapper, with the same addresses
        with evaluating(self.env):
            super()._make_carrier()

    def _maybe_make_final_rollout(self, make_rollout: bool) -> None:
        with evaluating(self.policy):
            super()._maybe_make_final_rollout(make_rollout)


def give_to_worker(worker: Any, statistics: Statistics | None) -> bool:
    return give_statistics(worker.env, statistics)


def dump_in_worker(worker: Any, step: int | None) -> None:
    dump_videos(worker.env, step=step)


def snapshot_collector(collector: Any) -> Snapshot:
    (state,) = call_in_workers(collector, _save_in_worker)
    return {"collector": state, "trajectories": PendingTrajectories(collector).state_dict()}


def restore_collector(collector: Any, snapshot: Snapshot) -> bool:
    """Say whether the saved episodes go on."""
    with transaction():
        (goes_on,) = load_in_workers(collector, _load_in_worker, [(snapshot["collector"],)])
        collector._flush_trajectory_assembly()
        forget(collector)
        load_parts({"trajectories": PendingTrajectories(collector)} if goes_on else {}, snapshot)
    return goes_on


def _save_in_worker(worker: Any) -> dict[str, Any]:
    with warnings.catch_warnings():  # nobody has asked for a save yet
        warnings.simplefilter("ignore")
        state = worker.state_dict()
    return copy_state({key: value for key, value in state.items() if key != "policy_state_dict"})


def _load_in_worker(worker: Any, state: dict[str, Any]) -> bool:
    with contextlib.ExitStack() as stack:
        for module in worker.env.modules():
            if isinstance(module, VecNorm | VecNormV2):  # they are frozen, and training may share them
                stack.enter_context(shadowed(module, _load_from_state_dict=lambda *_, **__: None))
        worker.load_state_dict(state, strict=False)
    return hasattr(worker, "_resumes_mid_episode") and worker._resumes_mid_episode()
