"""The collector in the process of an Evaluator with ``backend="process"``."""

from __future__ import annotations

from typing import Any

from torchrl.collectors import Collector
from torchrl.envs import EnvBase

from torchrl_devicefix.evaluation.isolation import evaluating
from torchrl_devicefix.evaluation.rollouts import missing_for_memory
from torchrl_devicefix.evaluation.statistics import Statistics, give_statistics
from torchrl_devicefix.evaluation.videos import dump_videos
from torchrl_devicefix.state.statistics.borrowing import BORROWED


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


def give_to_actor(actor: Any, statistics: Statistics) -> bool:
    return give_statistics(actor._runtime.env, statistics)


def dump_in_worker(worker: Any, step: int | None) -> None:
    dump_videos(worker.env, step=step)
