"""The drop-in recorder."""

from __future__ import annotations

import functools
from contextlib import ExitStack
from typing import Any

import torch
import torchrl.trainers
from tensordict import TensorDictBase
from torchrl.envs import ExplorationType
from torchrl.trainers import LogValidationReward as _Stock

from torchrl_devicefix.devices.location import weights_device
from torchrl_devicefix.evaluation.isolation import evaluating, warn_of_blank
from torchrl_devicefix.evaluation.rollouts import module_behind
from torchrl_devicefix.evaluation.statistics import join_trainer
from torchrl_devicefix.evaluation.twin import apart_from_other_threads
from torchrl_devicefix.state.streams import process_state_kept
from torchrl_devicefix.swap import Fix, Upstream, fix
from torchrl_devicefix.swap.steering import shadowed
from torchrl_devicefix.trainers.recorder.environment import (
    check_environment,
    close_environment,
    copy_statistics,
    open_environment,
)
from torchrl_devicefix.trainers.recorder.hydra_policy import copies_made_by_hydra, trained_policy
from torchrl_devicefix.trainers.recorder.stand_in import env_stand_in
from torchrl_devicefix.trainers.recorder.state import RecorderState
from torchrl_devicefix.trainers.recorder.whole_episodes import WholeEpisodes

EVALUATION = Fix(
    "recorder.evaluation",
    "The recorder takes only a TransformedEnv, closes it on every call, and disturbs training.",
    remedy="It takes any env or EnvCreator on any device, keeps it open until training ends, dumps every video,"
    " restores modes, random streams and statistics, and gives blank normalisers those of training.",
)
DETERMINISTIC = Fix(
    "recorder.deterministic",
    "The recorder explores by default, against its documentation.",
    remedy="The default is `ExplorationType.DETERMINISTIC`.",
)
HYDRA_POLICY = Fix(
    "recorder.hydra_policy",
    "A recorder given ${actor} by Hydra evaluates an untrained copy.",
    remedy="It evaluates the network in training.",
)


class _Evaluation(_Stock):
    @fix(EVALUATION)
    def __init__(self, upstream: Upstream, *, statistics_from: Any = None, **kwargs: Any) -> None:
        upstream(**kwargs)
        if statistics_from is not None:
            self.statistics_from = statistics_from

    @fix(EVALUATION)
    def __call__(self, upstream: Upstream, batch: TensorDictBase | None) -> dict[str, Any] | None:
        if self._count % self.record_interval:
            with shadowed(self, environment=env_stand_in(self.environment, self.log_keys)):
                return upstream(batch)
        with torch.inference_mode(False):
            env, policy = open_environment(self), apart_from_other_threads(self.policy_exploration)
            module = module_behind(policy)
            copy_statistics(self)
            with (
                process_state_kept(env.device, weights_device(module, or_first=True), policy=module),
                evaluating(module, env) as blank,
                shadowed(self, environment=env_stand_in(env, self.log_keys), policy_exploration=policy),
            ):
                warn_of_blank(blank)
                return upstream(batch)

    @fix(EVALUATION)
    def register(self, upstream: Upstream, trainer: torchrl.trainers.Trainer, name: str = "recorder") -> None:
        check_environment(self.environment)
        upstream(trainer, name)
        join_trainer(self, getattr(trainer, "collector", None))
        # For a trainer without the swap. Queued late, so that the user's own shutdown hooks can still evaluate.
        trainer.register_op("setup", lambda: trainer.register_op("shutdown", lambda: close_environment(self)))


class _Deterministic(_Stock):
    @fix(DETERMINISTIC)
    def __init__(self, upstream: Upstream, **kwargs: Any) -> None:
        kwargs.setdefault("exploration_type", ExplorationType.DETERMINISTIC)
        upstream(**kwargs)


class _HydraPolicy(_Stock):
    @fix(HYDRA_POLICY)
    def __init__(self, upstream: Upstream, **kwargs: Any) -> None:
        upstream(**kwargs)
        if copies := copies_made_by_hydra(self.policy_exploration):
            self._copies_made_by_hydra = copies

    @fix(HYDRA_POLICY)
    def register(self, upstream: Upstream, trainer: torchrl.trainers.Trainer, name: str = "recorder") -> None:
        upstream(trainer, name)
        _replace_copies(self, trainer)


class LogValidationReward(_Evaluation, _Deterministic, _HydraPolicy, WholeEpisodes, RecorderState):
    """A trainer hook that evaluates the policy, and leaves training as it found it.

    It takes the arguments of :class:`torchrl.trainers.LogValidationReward`, with these differences.

    Args:
        environment: Any env, or an ``EnvCreator``, on any device. It stays open until training ends.
        exploration_type: Defaults to ``ExplorationType.DETERMINISTIC``.
        statistics_from: An env, an ``EnvCreator`` or a collector. Before each evaluation, its learned statistics are
            copied into ``environment`` with :func:`~torchrl_devicefix.copy_env_state`. Without it, normalisers that
            have no statistics of their own take those of the trainer's collector.
    """


Recorder = LogValidationReward


class _Trainer(torchrl.trainers.Trainer):
    """Scripts and torchrl's ``make_trainer`` also add the recorder with ``register_op``, past its ``register``."""

    @fix(HYDRA_POLICY)
    def _setup_hook(self, upstream: Upstream) -> None:
        for recorder in _recorders(self):
            _replace_copies(recorder, self)
        upstream()

    @fix(EVALUATION)
    def _shutdown_hook(self, upstream: Upstream) -> None:
        with _closing_recorders(self):
            upstream()

    @fix(EVALUATION)
    def shutdown(self, upstream: Upstream) -> None:
        with _closing_recorders(self):
            upstream()


class _TrainerJoinsRecorders(torchrl.trainers.Trainer):
    @fix(EVALUATION)
    def _setup_hook(self, upstream: Upstream) -> None:
        for recorder in _recorders(self):
            join_trainer(recorder, self.collector)
        upstream()


def _recorders(trainer: torchrl.trainers.Trainer) -> list[_Stock]:
    stages = [ops for name, ops in vars(trainer).items() if name.endswith("_ops") and isinstance(ops, list)]
    hooks = [getattr(op, "__wrapped__", op) for ops in stages for op, _ in ops]
    return [hook for hook in hooks if isinstance(hook, _Stock)]


def _closing_recorders(trainer: torchrl.trainers.Trainer) -> ExitStack:
    stack = ExitStack()
    for recorder in _recorders(trainer):
        stack.callback(close_environment, recorder)
    return stack


def _replace_copies(recorder: _Stock, trainer: torchrl.trainers.Trainer) -> None:
    copies = vars(recorder).pop("_copies_made_by_hydra", [])
    if "statistics_from" in copies:
        recorder.statistics_from = trainer.collector
    if "policy_exploration" not in copies:
        return
    policy = recorder.policy_exploration
    if isinstance(policy, functools.partial):  # the trainers accept an actor with `_partial_: true`
        with process_state_kept():
            policy = policy()
    if isinstance(policy, torch.nn.Module):
        recorder.policy_exploration = trained_policy(policy, trainer)
