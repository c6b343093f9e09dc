"""The overrides that take an Evaluator's evaluations through a ``Session``."""

from __future__ import annotations

import functools
import threading
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.collectors import Evaluator, _evaluator
from torchrl.collectors._evaluator import _RayEvalBackend, _ThreadEvalBackend
from torchrl.envs import EnvBase

from torchrl_devicefix.evaluation.evaluator import ray_backend
from torchrl_devicefix.evaluation.evaluator.session import Request, Session, session_of
from torchrl_devicefix.evaluation.evaluator.worker import dump_in_worker
from torchrl_devicefix.evaluation.rollouts import roll_out
from torchrl_devicefix.evaluation.statistics.learned import FROZEN_BY_EVALUATOR
from torchrl_devicefix.evaluation.statistics.sources import has_named_source, read_statistics
from torchrl_devicefix.evaluation.streams import note_seeding, streams_left_alone
from torchrl_devicefix.evaluation.videos import dump_videos
from torchrl_devicefix.state.running_stats import normalisers_of
from torchrl_devicefix.swap import Fix, Upstream, changed_results, fix, fix_function
from torchrl_devicefix.swap.steering import shadowed
from torchrl_devicefix.workers.calls import call_in_workers

FIX = Fix(
    "evaluator.evaluation",
    "An Evaluator overwrites the policy that it is given, changes its mode, updates statistics in workers, clears a"
    " recurrent policy's memory and logs NaN.",
    remedy="It evaluates as the recorder does, on a copy of the policy, and takes `statistics_from`.",
    after="torchrl.collectors",
)


fix_function(FIX, "_manual_seed_impl", torch.random)(note_seeding)


@fix_function(FIX, "_freeze_vecnorm", _evaluator)
def _freeze_vecnorm(upstream: Upstream, env: Any) -> Any:
    """Only one that the user has frozen keeps its own statistics in a trainer."""
    running = [norm for norm in normalisers_of(env) if not norm.frozen] if isinstance(env, EnvBase) else []
    result = upstream(env)
    for norm in running:
        vars(norm)[FROZEN_BY_EVALUATOR] = norm.frozen
    return result


class _Evaluator(Evaluator):
    @fix(FIX)
    def __init__(self, upstream: Upstream, env: Any, *args: Any, statistics_from: Any = None, **kwargs: Any) -> None:
        upstream(env, *args, **kwargs)
        self.statistics_from = statistics_from
        if isinstance(self._backend, _ThreadEvalBackend):
            session = self._backend._session = Session(self._backend, kwargs.get("policy_factory"))
            session.owns_env = not isinstance(env, EnvBase)

    @fix(FIX)
    def _prepare_weights_dict(self, upstream: Upstream, weights: Any, weights_dict: Any) -> dict[str, Any] | None:
        if not isinstance(self._backend, _ThreadEvalBackend):
            if isinstance(self._backend, _RayEvalBackend):
                ray_backend.prepare(self)
            return upstream(weights, weights_dict)
        session, request = session_of(self._backend), Request(upstream(weights, weights_dict))
        if has_named_source(self) or session.takes_statistics:
            request.statistics = read_statistics(self)
            if request.statistics and not has_named_source(self):
                changed_results("evaluator.hook")
        session.prepare(request, self._backend._env)
        return request

    @fix(FIX)
    def _finalize(self, upstream: Upstream, raw: dict[str, Any]) -> dict[str, Any]:
        if isinstance(self._backend, _RayEvalBackend):
            ray_backend.finish(self._backend, raw.get("_step"), self._dump_video)
        changed_results("evaluator.ray" if isinstance(self._backend, _RayEvalBackend) else FIX)
        return upstream(raw)

    @fix(FIX)
    def trigger_eval(self, upstream: Upstream, weights: Any = None, step: int | None = None, **kwargs: Any) -> bool:
        if self._busy_policy == "skip" and self.pending:  # without asking training for its statistics
            self._next_step(step)
            return False
        accepted = upstream(weights, step, **kwargs)
        if accepted and isinstance(self._backend, _ThreadEvalBackend):
            session_of(self._backend).wait_if_exposed(may_wait=threading.current_thread() is not self._async_thread)
        return accepted

    @fix(FIX)
    def shutdown(self, upstream: Upstream, *args: Any, **kwargs: Any) -> None:
        if isinstance(self._backend, _RayEvalBackend):
            ray_backend.close(self._backend)
        upstream(*args, **kwargs)


class _Backend(_ThreadEvalBackend):
    @fix(FIX)
    def _run_eval(self, upstream: Upstream, weights_dict: dict[str, Any] | None) -> dict[str, Any]:
        with session_of(self).running(self, weights_dict):
            return upstream(weights_dict)

    @fix(FIX)
    def run_episodes(self, upstream: Upstream, weights_dict: dict[str, Any] | None, seed: int | None) -> Any:
        with session_of(self).running(self, weights_dict, has_a_seed=seed is not None):
            return upstream(weights_dict, seed)

    @fix(FIX)
    def _ensure_collector(self, upstream: Upstream) -> None:
        if self._collector is None:
            session_of(self).build_collector(self, upstream)

    @fix(FIX)
    def _load_weights(self, upstream: Upstream, weights_dict: dict[str, Any] | None, direct: bool = False) -> None:
        session_of(self).load_weights(self, functools.partial(upstream, weights_dict, direct), direct)

    @fix(FIX)
    def _rollouts_per_env(self, upstream: Upstream, seed: int | None = None) -> Iterator[TensorDictBase]:
        env = self._env

        def rollout(max_steps: int, policy: Any, auto_cast_to_device: bool, **options: Any) -> TensorDictBase:
            steps = roll_out(env, policy, max_steps=max_steps, **options)
            return steps if env.device is None else steps.to(env.device)

        with shadowed(self, _env=SimpleNamespace(rollout=rollout, set_seed=env.set_seed, device=None)):
            return iter(list(upstream(seed)))

    @fix(FIX)
    def dump_video(self, upstream: Upstream, step: int | None = None) -> None:
        with session_of(self).lock:
            if self._use_multi_collector and self._collector is not None:
                call_in_workers(self._collector, dump_in_worker, [(step,)])
            elif not self._per_env and isinstance(env := getattr(self._collector, "env", None), EnvBase):
                dump_videos(env, step=step)
            else:
                upstream(step)

    @fix(FIX)
    def dump_env_video(self, upstream: Upstream, step: int | None = None) -> None:
        with session_of(self).lock:
            dump_videos(self._env, step=step)

    @fix(FIX)
    def shutdown(self, upstream: Upstream, timeout: float) -> None:
        with streams_left_alone():
            session_of(self).before_closing(self)
            upstream(timeout)
            # Only a collector closes the env, and nobody else can close one that a factory has made.
            if self._collector is None and session_of(self).owns_env and isinstance(self._env, EnvBase):
                session_of(self).owns_env = False
                self._env.close(raise_if_closed=False)
