"""One Evaluator's evaluations, from the request in the caller's thread to the end of the rollout."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torchrl.envs import set_exploration_type
from torchrl.envs.batched_envs import BatchedEnvBase

from torchrl_devicefix.devices.location import weights_device
from torchrl_devicefix.evaluation.evaluator.environment import CollectorsEnv
from torchrl_devicefix.evaluation.evaluator.kept_record import Record, kept_record_of
from torchrl_devicefix.evaluation.evaluator.policy import GivenPolicy
from torchrl_devicefix.evaluation.evaluator.worker import (
    WorkerCollector,
    give_to_worker,
    restore_collector,
    snapshot_collector,
)
from torchrl_devicefix.evaluation.isolation import evaluating, evaluating_in_workers, warn_of_blank
from torchrl_devicefix.evaluation.policy_copy import copy_of, take_over
from torchrl_devicefix.evaluation.rollouts import module_behind
from torchrl_devicefix.evaluation.statistics.sources import Statistics, give_statistics
from torchrl_devicefix.evaluation.streams import Moment, Streams
from torchrl_devicefix.state import pending_trajectories
from torchrl_devicefix.state.env_snapshot import restore_env, snapshot_env
from torchrl_devicefix.swap.steering import shadowed
from torchrl_devicefix.workers.calls import call_in_workers


class Request(dict[str, Any]):
    """Upstream's weights by model, with what else only the caller's thread may read."""

    def __init__(self, weights: dict[str, Any] | None) -> None:
        super().__init__(weights or {})
        self.statistics: Statistics | None = None
        self.moment = Moment.now()
        self.policy: Any = None
        self.done = threading.Event()


class Session:
    """What the plugin keeps for a thread or process backend. It holds no reference to the backend."""

    def __init__(self, backend: Any, policy_factory: object = None) -> None:
        self.lock = threading.RLock()
        self.policy = None if backend._policy is None else GivenPolicy(backend._policy, policy_factory)
        if self.policy is not None and backend._collector is not None:  # it has run without the plugin
            self.policy.is_own = True
        self.takes_statistics = True  # until the env is known
        self.owns_env = False
        self._exposed: threading.Event | None = None  # the end of the latest request, if it has no copy of the policy
        self._env_in_use: Any = None
        self.collectors_env: CollectorsEnv | None = None
        self._streams = Streams()
        self._request = Request(None)
        self._holds = ExitStack()

    def prepare(self, request: Request, env: Any) -> None:
        """Copy the policy now. Later a loss may have put other parameters into it, or an optimizer be half way."""
        if self.policy is not None:
            self.policy.note_request(has_weights="policy" in request)
            request.policy = self.policy.as_it_is_now(env)
            self._exposed = request.done if self.policy.is_exposed(request.policy) else None

    def wait_if_exposed(self, may_wait: bool) -> None:
        """Training must not go on while the very policy that it trains is being evaluated."""
        if self._exposed is not None and may_wait:
            self._exposed.wait()

    def record(self, backend: Any) -> Record | None:
        """The env and the streams between two evaluations. ``None`` before the first, and once the env is closed."""
        with self.lock:
            if self._env_in_use is None:
                return None
            take = snapshot_collector if backend._use_multi_collector else snapshot_env
            return {"env": take(self._env_in_use), "random": self._streams.states}

    def load_now(self, backend: Any, statistics: Statistics | None) -> None:
        """Give the env the record that is due. Its collector is built first, since that resets it."""
        (request := Request(None)).statistics = statistics
        with self.running(backend, request):
            if not backend._per_env:
                backend._ensure_collector()
            self._resume(backend, self._env_of(backend, backend._per_env))

    def before_closing(self, backend: Any) -> None:
        """A trainer saves after it has shut its Evaluator down."""
        if self.lock.acquire(blocking=False):
            try:
                kept_record_of(backend).renew(lambda: self.record(backend))
            finally:
                self.lock.release()
        self._env_in_use = None

    @contextmanager
    def running(self, backend: Any, weights: dict[str, Any] | None, has_a_seed: bool = False) -> Iterator[None]:
        """Around upstream's evaluation, which calls ``build_collector`` and ``load_weights`` in turn."""
        request = weights if isinstance(weights, Request) else Request(weights)
        grad_mode, kept = torch.is_grad_enabled(), kept_record_of(backend)
        with ExitStack() as stack:
            stack.callback(request.done.set)
            stack.enter_context(self.lock)
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.set_grad_enabled(grad_mode))
            if kept.is_kept_current:
                stack.push(lambda error, *_: None if error else kept.renew(lambda: self.record(backend)))
            stack.enter_context(self._own_streams(backend, request, Streams() if has_a_seed else self._streams))
            stack.callback(_forget_failed_collector, backend)
            self._request, self._holds = request, stack
            stack.callback(setattr, self, "_request", Request(None))
            if not backend._use_multi_collector:
                self._set_up(backend)
            yield

    def build_collector(self, backend: Any, build: Callable[[], None]) -> None:
        """A collector's constructor resets the env and runs the policy."""
        options = backend._collector_kwargs or {}
        if backend._use_multi_collector:
            worker = functools.partial(WorkerCollector, self._request.statistics)
            with shadowed(backend, _collector_kwargs={"collector_class": worker, **options}):
                return build()
        if isinstance(backend._env, BatchedEnvBase):  # it has been given them
            options = {**options, "create_env_kwargs": None}
        with_memory = options.get("auto_register_policy_transforms") is not False
        self.collectors_env = CollectorsEnv(backend._env, backend._policy, backend._max_steps, with_memory)
        env = self.collectors_env.env
        with shadowed(backend, _env=env, _collector_kwargs=options), evaluating(module_behind(backend._policy), env):
            return build()

    def load_weights(self, backend: Any, load: Callable[[], None], direct: bool) -> None:
        """Then hold everything until the evaluation ends. The weights may bring a normaliser its statistics."""
        collector = backend._collector
        if backend._use_multi_collector:
            goes_on = self._resume_worker(backend) or "_traj_assembly" in vars(collector)
            (self.takes_statistics,) = call_in_workers(collector, give_to_worker, [(self._request.statistics,)])
            load()
            blank = self._holds.enter_context(evaluating_in_workers(collector))
            has_new_statistics = self.takes_statistics and self._request.statistics is not None
            if goes_on and (has_new_statistics or (self._request and pending_trajectories.holds_any(collector))):
                collector.reset()  # it works in whole batches, and what is left of the last is not the new policy's
            return warn_of_blank(blank)
        env, policies = self._env_of(backend, direct), [module_behind(backend._policy)]
        self._resume(backend, env)
        load()
        moved = None if direct else getattr(collector, "policy", None)
        if isinstance(moved, torch.nn.Module) and moved is not backend._policy:  # the collector's copy on its device
            take_over(moved, copy_of(backend._policy, env).to(collector.policy_device))
            policies.append(moved)
        return warn_of_blank(self._holds.enter_context(evaluating(*policies, env)))

    def _env_of(self, backend: Any, direct: bool) -> Any:
        if direct or self.collectors_env is None:
            return backend._env
        self.collectors_env.follow()
        return getattr(backend._collector, "env", self.collectors_env.env)

    def _resume(self, backend: Any, env: Any) -> None:
        self._env_in_use = env
        if (due := kept_record_of(backend).take_due()) is not None:
            if not restore_env(env, due["env"]).another_run:  # with the statistics that its workers had then
                self._streams.go_on_from(due.get("random", {}))
            give_statistics(backend._env, self._request.statistics)

    def _resume_worker(self, backend: Any) -> bool:
        """Say whether the saved episodes go on."""
        self._env_in_use, due = backend._collector, kept_record_of(backend).take_due()
        return due is not None and restore_collector(backend._collector, due["env"])

    def _set_up(self, backend: Any) -> None:
        factory = backend._policy_factory
        backend._ensure_env_and_policy()
        env_options = (backend._collector_kwargs or {}).get("create_env_kwargs")
        if env_options and isinstance(backend._env, BatchedEnvBase):
            backend._env.update_kwargs(env_options)  # the collector would, but only after its workers have started
        if self.policy is None:
            self.policy = GivenPolicy(backend._policy, factory)
        self.takes_statistics = give_statistics(backend._env, self._request.statistics)
        device = weights_device(self.policy.module, or_first=True) or backend._device
        copied = self.policy.as_it_is_now(backend._env) if self._request.policy is None else self._request.policy
        running = self._holds.enter_context(self.policy.standing_for(copied, "policy" in self._request))
        self._holds.enter_context(shadowed(backend, _policy=running, _device=device))

    @contextmanager
    def _own_streams(self, backend: Any, request: Request, streams: Streams) -> Iterator[None]:
        in_background = threading.current_thread() is backend._thread
        # The type is set this early because a collector's constructor would otherwise sample an action.
        with (
            streams.drawing(request.moment, in_background),
            set_exploration_type(backend._exploration_type) if in_background else nullcontext(),
        ):
            yield


def session_of(backend: Any) -> Session:
    if "_session" not in vars(backend):
        backend._session = Session(backend)
    return backend._session


def _forget_failed_collector(backend: Any) -> None:
    """A collector shuts down when its rollout raises. The next evaluation builds another."""
    if getattr(backend._collector, "closed", False) and not backend._shutdown_flag:
        backend._collector = backend._collector_iter = None
