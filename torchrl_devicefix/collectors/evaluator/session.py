"""One Evaluator's evaluations, from the request in the caller's thread to the end of the rollout."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from tensordict import TensorDict
from torchrl.collectors import Evaluator
from torchrl.envs import set_exploration_type
from torchrl.envs.batched_envs import BatchedEnvBase
from torchrl.weight_update import WeightStrategy

from torchrl_devicefix.collectors.evaluator.environment import CollectorsEnv
from torchrl_devicefix.collectors.evaluator.policy import GivenPolicy
from torchrl_devicefix.collectors.evaluator.streams import Streams
from torchrl_devicefix.collectors.evaluator.worker import (
    WorkerCollector,
    give_to_worker,
    restore_collector,
    snapshot_collector,
)
from torchrl_devicefix.devices.backends import started_devices
from torchrl_devicefix.devices.location import weights_device
from torchrl_devicefix.evaluation.isolation import evaluating, evaluating_in_workers, warn_of_blank
from torchrl_devicefix.evaluation.progress import progress_of
from torchrl_devicefix.evaluation.rollouts import module_behind
from torchrl_devicefix.evaluation.statistics import Statistics, give_statistics
from torchrl_devicefix.state import pending_trajectories
from torchrl_devicefix.state.env_snapshot import Snapshot, restore_env, snapshot_env
from torchrl_devicefix.state.streams import read_streams
from torchrl_devicefix.swap.steering import shadowed
from torchrl_devicefix.workers.calls import call_in_workers


class Request(dict[str, Any]):
    """Upstream's weights by model, with what else only the caller's thread may read."""

    def __init__(self, weights: dict[str, Any] | None) -> None:
        super().__init__(weights or {})
        self.statistics: Statistics | None = None
        self.streams = read_streams(started_devices())
        self.is_in_trainer = False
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
        self.latest: Request | None = None
        self.accepted: Request | None = None  # the last one that was left to the background
        self.collectors_env: CollectorsEnv | None = None
        self._streams = Streams()
        self._request = Request(None)
        self._holds = ExitStack()

    def prepare(self, request: Request, is_idle: bool) -> None:
        """Read the policy now. Later a loss may have put other parameters into it, or an optimizer be half way."""
        self.latest = request
        if self.policy is None:
            return
        # Upstream is not pending between taking a request from its queue and starting on it.
        is_idle = is_idle and (self.accepted is None or self.accepted.done.is_set())
        if is_idle and self.lock.acquire(blocking=False):
            try:
                self.policy.follow()
            finally:
                self.lock.release()
        elif "policy" not in request and self.policy.is_in_training():
            request["policy"] = Evaluator.extract_weights(self.policy.module)

    @contextmanager
    def running(self, backend: Any, weights: dict[str, Any] | None) -> Iterator[None]:
        """Around upstream's evaluation, which calls ``build_collector`` and ``load_weights`` in turn."""
        request = weights if isinstance(weights, Request) else Request(weights)
        grad_mode = torch.is_grad_enabled()
        with ExitStack() as stack:
            stack.callback(request.done.set)
            stack.enter_context(self.lock)
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.set_grad_enabled(grad_mode))
            stack.enter_context(self._own_streams(backend, request))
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
        env, policies = backend._env, [module_behind(backend._policy)]
        if not direct and self.collectors_env is not None:
            self.collectors_env.follow()
            env = getattr(collector, "env", self.collectors_env.env)
        self._resume(backend, env)
        load()
        moved = None if direct else getattr(collector, "policy", None)
        if isinstance(moved, torch.nn.Module) and moved is not backend._policy:  # the collector's copy on its device
            WeightStrategy().apply_weights(moved, TensorDict.from_module(backend._policy).data)
            policies.append(moved)
        return warn_of_blank(self._holds.enter_context(evaluating(*policies, env)))

    def _resume(self, backend: Any, env: Any) -> None:
        if (snapshot := progress_of(backend).take_due()) is not None:
            restore_env(env, snapshot)  # with the statistics that its workers had then
            give_statistics(backend._env, self._request.statistics)
        self._note_at_end(backend, functools.partial(snapshot_env, env))

    def _resume_worker(self, backend: Any) -> bool:
        """Say whether the saved episodes go on."""
        snapshot = progress_of(backend).take_due()
        self._note_at_end(backend, functools.partial(snapshot_collector, backend._collector))
        return snapshot is not None and restore_collector(backend._collector, snapshot)

    def _note_at_end(self, backend: Any, take: Callable[[], Snapshot]) -> None:
        self._holds.push(lambda error, *_: progress_of(backend).note(take) if error is None else None)

    def _set_up(self, backend: Any) -> None:
        factory = backend._policy_factory
        backend._ensure_env_and_policy()
        env_options = (backend._collector_kwargs or {}).get("create_env_kwargs")
        if env_options and isinstance(backend._env, BatchedEnvBase):
            backend._env.update_kwargs(env_options)  # the collector would, but only after its workers have started
        if self.policy is None:
            self.policy = GivenPolicy(backend._policy, factory)
            self.policy.follow()
        self.takes_statistics = give_statistics(backend._env, self._request.statistics)
        device = weights_device(self.policy.module, or_first=True) or backend._device
        self._holds.enter_context(shadowed(backend, _policy=self.policy.running, _device=device))
        if "policy" in self._request:
            self._holds.enter_context(self.policy.taking_weights(self._request.is_in_trainer))

    @contextmanager
    def _own_streams(self, backend: Any, request: Request) -> Iterator[None]:
        if threading.current_thread() is not backend._thread:
            devices = backend._device, getattr(backend._env, "device", None)
            with self._streams.borrowed(*devices, policy=None):
                yield
            return
        # The type is set this early because a collector's constructor would otherwise sample an action.
        with self._streams.beside_training(request.streams), set_exploration_type(backend._exploration_type):
            yield


def session_of(backend: Any) -> Session:
    if "_session" not in vars(backend):
        backend._session = Session(backend)
    return backend._session


def _forget_failed_collector(backend: Any) -> None:
    """A collector shuts down when its rollout raises. The next evaluation builds another."""
    if getattr(backend._collector, "closed", False) and not backend._shutdown_flag:
        backend._collector = backend._collector_iter = None
