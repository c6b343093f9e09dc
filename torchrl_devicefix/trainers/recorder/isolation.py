"""Context managers that keep an evaluation from leaving traces in training."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch import nn
from torchrl.envs import EnvBase, ParallelEnv, SerialEnv, VecNorm, VecNormV2
from torchrl.record import VideoRecorder

from torchrl_devicefix.workers.calls import call_in_workers, has_lost_a_worker
from torchrl_devicefix.workers.nesting import batched_base

_held_in_this_worker: list[ExitStack] = []


@contextmanager
def evaluating(subject: object) -> Iterator[None]:
    """Hold a policy or an env, batched workers included, in eval mode with its running statistics fixed."""
    with ExitStack() as undo:
        if isinstance(subject, nn.Module):
            undo.enter_context(_eval_mode(subject))
            for module in subject.modules():
                if isinstance(module, VecNorm | VecNormV2):
                    undo.enter_context(_statistics_kept(module))
                elif isinstance(module, VideoRecorder):
                    undo.callback(_drop_frames, module)
        batched = batched_base(subject) if isinstance(subject, EnvBase) else None
        if isinstance(batched, SerialEnv):
            call_in_workers(batched, lambda env: undo.enter_context(evaluating(env)))
        elif batched is not None:
            call_in_workers(batched, _start_evaluating)
            undo.callback(_release_workers, batched)
        yield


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
def _statistics_kept(norm: VecNorm | VecNormV2) -> Iterator[None]:
    if not getattr(norm, "stateful", True):
        yield
        return
    if isinstance(norm, VecNormV2):
        names = ["_loc", "_var", "_count", "initialized"]
        counts = [] if norm._count is None else list(norm._count.values(True, True))
    else:
        names = ["_td"]
        sums = {} if norm._td is None else norm._td.flatten_keys()
        counts = [count for key, count in sums.items() if key.endswith("_count")]
    if len(counts) >= len(norm.in_keys) and all(count.all() for count in counts):
        during: dict[str, object] = {"frozen": True}
    else:  # Frozen, statistics without data would give NaN. They learn on a copy that is thrown away.
        during = {name: None if (value := getattr(norm, name)) is None else value.clone() for name in names}
    before = {name: getattr(norm, name) for name in during}
    try:
        for name, value in during.items():
            setattr(norm, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(norm, name, value)


def _drop_frames(video: VideoRecorder) -> None:
    """A rollout that raises dumps nothing, and its frames would open the next video."""
    video.obs, video.count = [], 0


def _start_evaluating(env: EnvBase) -> None:
    undo = ExitStack()
    undo.enter_context(evaluating(env))
    _held_in_this_worker.append(undo)


def _stop_evaluating(_env: EnvBase) -> None:
    _held_in_this_worker.pop().close()


def _release_workers(batched: ParallelEnv) -> None:
    # After a worker's death there is nothing to put back, and the error that matters is already on its way.
    if not batched.is_closed and not has_lost_a_worker(batched):
        call_in_workers(batched, _stop_evaluating)
