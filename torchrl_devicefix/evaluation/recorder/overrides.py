"""The overrides that take the recorder's evaluations through the shared mechanisms."""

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
from torchrl_devicefix.evaluation.policy_copy import copy_of
from torchrl_devicefix.evaluation.recorder.environment import (
    check_environment,
    close_environment,
    copy_statistics,
    open_environment,
)
from torchrl_devicefix.evaluation.recorder.hydra_policy import copies_made_by_hydra, trained_policy, weights_checksum
from torchrl_devicefix.evaluation.recorder.stand_in import env_stand_in
from torchrl_devicefix.evaluation.rollouts import module_behind
from torchrl_devicefix.evaluation.statistics.sources import join_trainer
from torchrl_devicefix.evaluation.streams import Moment, note_seeding, streams_left_alone, streams_of
from torchrl_devicefix.swap import Fix, Upstream, changed_results, fix, fix_function
from torchrl_devicefix.swap.steering import shadowed

EVALUATION = Fix(
    "recorder.evaluation",
    "The recorder takes only a TransformedEnv, closes it on every call, and disturbs training.",
    remedy="It takes any env or EnvCreator on any device, keeps it open until training ends, dumps every video,"
    " runs a copy of the policy on random streams of its own, and gives its normalisers the statistics of training.",
    after="torchrl.trainers",
)
DETERMINISTIC = Fix(
    "recorder.deterministic",
    "The recorder explores by default, against its documentation.",
    remedy="The default is `ExplorationType.DETERMINISTIC`.",
    after="torchrl.trainers",
)
HYDRA_POLICY = Fix(
    "recorder.hydra_policy",
    "A recorder given ${actor} by Hydra evaluates an untrained copy.",
    remedy="It evaluates the network in training.",
    after="torchrl.trainers",
)


fix_function(EVALUATION, "_manual_seed_impl", torch.random)(note_seeding)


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
            env = open_environment(self)
            copy_statistics(self)
            module = module_behind(policy := copy_of(self.policy_exploration, env))
            with (
                streams_of(self).drawing(Moment.now(env.device, weights_device(module, or_first=True))),
                evaluating(module, env) as blank,
                shadowed(self, environment=env_stand_in(env, self.log_keys), policy_exploration=policy),
            ):
                changed_results(EVALUATION)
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
        if "exploration_type" not in kwargs:
            kwargs["exploration_type"] = ExplorationType.DETERMINISTIC
            changed_results(DETERMINISTIC)
        upstream(**kwargs)


class _HydraPolicy(_Stock):
    @fix(HYDRA_POLICY)
    def __init__(self, upstream: Upstream, **kwargs: Any) -> None:
        upstream(**kwargs)
        if copies := copies_made_by_hydra(self.policy_exploration):
            self._copies_made_by_hydra = copies
            self._weights_from_hydra = weights_checksum(self.policy_exploration)

    @fix(HYDRA_POLICY)
    def register(self, upstream: Upstream, trainer: torchrl.trainers.Trainer, name: str = "recorder") -> None:
        upstream(trainer, name)
        _replace_copies(self, trainer)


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
    as_built = vars(recorder).pop("_weights_from_hydra", None)
    if "policy_exploration" not in copies or weights_checksum(recorder.policy_exploration) != as_built:
        return
    policy = recorder.policy_exploration
    if isinstance(policy, functools.partial):  # the trainers accept an actor with `_partial_: true`
        with streams_left_alone():
            policy = policy()
    if isinstance(policy, torch.nn.Module):
        recorder.policy_exploration = trained_policy(policy, trainer)
        changed_results(HYDRA_POLICY)
