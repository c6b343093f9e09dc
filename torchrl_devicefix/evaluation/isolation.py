"""Context managers that keep an evaluation from leaving traces in training."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from torch import nn
from torchrl.envs import EnvBase, SerialEnv, VecNorm, VecNormV2
from torchrl.record import VideoRecorder

from torchrl_devicefix.evaluation.statistics.gym_normalisers import moments_kept
from torchrl_devicefix.state.running_stats import COUNT_WITHOUT_STEPS, counts_of, has_seen_no_step
from torchrl_devicefix.workers.calls import call_in_workers, held_in_workers
from torchrl_devicefix.workers.nesting import batched_base


@contextmanager
def evaluating(*subjects: object) -> Iterator[list[str]]:
    """Hold policies and envs, batched workers included, in eval mode with their running statistics fixed.

    Yields the names of the normalisers that have no statistics.
    """
    with ExitStack() as undo:
        yield [name for subject in subjects for name in _hold(subject, undo)]


@contextmanager
def evaluating_in_workers(owner: Any) -> Iterator[list[str]]:
    """The same in each worker of a ParallelEnv or of a collector."""
    with held_in_workers(owner, _evaluating_worker) as answers:
        yield [name for names in answers for name in names]


def warn_of_blank(normalisers: list[str]) -> None:
    if normalisers:
        warnings.warn(
            f"The evaluation env's {' and '.join(dict.fromkeys(normalisers))} has no statistics, so it makes up its "
            "own, and the results are not those of the policy in training. Pass statistics_from=.",
            stacklevel=3,
        )


def _hold(subject: object, undo: ExitStack) -> list[str]:
    blank = []
    if isinstance(subject, nn.Module):
        undo.enter_context(_eval_mode(subject))
        for module in subject.modules():
            if isinstance(module, VecNorm | VecNormV2) and getattr(module, "stateful", True):
                if is_blank := has_seen_no_step(module):
                    blank.append(f"{type(module).__name__}(keys={list(module.in_keys)})")
                is_usable = all(counts_of(module)) and not is_blank
                undo.enter_context(_statistics_kept(module, is_usable))
            elif isinstance(module, VideoRecorder):
                undo.enter_context(_frames_dropped_on_error(module))
    batched = batched_base(subject) if isinstance(subject, EnvBase) else None
    if isinstance(batched, SerialEnv):
        blank += [name for names in call_in_workers(batched, lambda env: _hold(env, undo)) for name in names]
    elif batched is not None:
        blank += undo.enter_context(evaluating_in_workers(batched))
    elif isinstance(subject, EnvBase):
        blank += undo.enter_context(moments_kept(subject))
    return blank


@contextmanager
def _eval_mode(root: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for _, module in root.named_modules(remove_duplicate=False)]
    try:
        for module, _ in modes:
            _set_mode(module, False)
        yield
    finally:
        for module, mode in modes:  # parents come first, so their children have the last word
            _set_mode(module, mode)


def _set_mode(module: nn.Module, training: bool) -> None:
    if module.training != training:
        module.train(training)  # some layers do work here, such as merging adapters
        module.training = training  # and TransformedEnv.train leaves its own flag alone


@contextmanager
def _statistics_kept(norm: VecNorm | VecNormV2, is_usable: bool) -> Iterator[None]:
    during: dict[str, object] = {"frozen": is_usable, COUNT_WITHOUT_STEPS: None}
    if not is_usable:  # Frozen, statistics without data would give NaN. They learn on a copy that is thrown away.
        names = ["_loc", "_var", "_count", "initialized"] if isinstance(norm, VecNormV2) else ["_td"]
        during |= {name: None if (value := getattr(norm, name)) is None else value.clone() for name in names}
    before = {name: getattr(norm, name, ()) for name in during}
    try:
        for name, value in during.items():
            setattr(norm, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(norm, name, value)


@contextmanager
def _frames_dropped_on_error(video: VideoRecorder) -> Iterator[None]:
    """A rollout that raises dumps nothing, and its frames would open the next video."""
    try:
        yield
    except BaseException:
        video.obs, video.count = [], 0
        raise


def _evaluating_worker(worker: Any) -> AbstractContextManager[list[str]]:
    return evaluating(*([worker] if isinstance(worker, EnvBase) else [worker.policy, worker.env]))
