"""Saving and loading a multi-process collector. Each worker's Collector keeps its own running episodes."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.collectors import MultiCollector, MultiSyncCollector

from torchrl_devicefix.collectors.resume import COUNTERS
from torchrl_devicefix.collectors.run_state import DEFERRED_STREAMS, Streams, guard_counters
from torchrl_devicefix.devices.backends import started_devices
from torchrl_devicefix.state import envelope, pending_trajectories, resume_warning
from torchrl_devicefix.state.host_copies import copy_state
from torchrl_devicefix.state.seeds import IS_ANOTHER_RUN
from torchrl_devicefix.state.stateful import YES, Stateful, guard, guard_attributes, load_parts, save_parts
from torchrl_devicefix.state.transaction import on_failure, on_success, transaction
from torchrl_devicefix.state.worker_loads import load_in_workers
from torchrl_devicefix.swap import Fix, Upstream, adds, changed_results, fix
from torchrl_devicefix.swap.steering import shadowed
from torchrl_devicefix.workers.calls import WorkerError, call_in_workers
from torchrl_devicefix.workers.interruption import restart_workers

FIX = Fix(
    "collectors.resume_workers",
    "A state that does not fit kills a collector's workers, and saving a running asynchronous one stalls it.",
    remedy="Such a state raises and changes nothing, and collection goes on after a save.",
)


class MultiCollectorResume(MultiCollector):
    _undoes_failed_loads = adds(FIX)(YES)

    @fix(FIX)
    def state_dict(self, upstream: Upstream) -> OrderedDict:
        try:
            paused = vars(self).get("_running_free") is False  # it is set once the collector has been started
            state = _state_while_paused(self, upstream) if paused else upstream()
        finally:
            restart_workers(self, keep_batch=True)
        envelope.add_record(
            state,
            lambda: copy_state(save_parts(_parts(self, with_episodes=True))),
            "The main process's policy is left out of the collector's state",
        )
        workers = (state[f"worker{index}"] for index in range(self.num_workers))
        resume_warning.warn_at_save(self, [own.get(envelope.KEY, {}).get("reason") for own in workers])
        return state

    @fix(FIX)
    def load_state_dict(self, upstream: Upstream, state_dict: OrderedDict) -> None:
        names = [f"worker{index}" for index in range(self.num_workers)]
        record = envelope.read_record(state_dict, "collector", *names, *COUNTERS) or {}
        if f"worker{self.num_workers}" in state_dict:
            raise ValueError(f"The collector's state is of more workers than the {self.num_workers} here.")
        with transaction():
            guard(self.policy if isinstance(self.policy, torch.nn.Module) else None)
            if self.closed:  # as at the end of a trainer's train()
                return load_parts(_parts(self, with_episodes=False), record)
            on_failure(restart_workers, self, True)
            call_in_workers(self, id)  # none of them may be at work while another loads what they share
            guard_counters(self)
            guard_attributes(self, IS_ANOTHER_RUN, DEFERRED_STREAMS)
            setattr(self, DEFERRED_STREAMS, None)
            with shadowed(self, num_workers=0):
                upstream(state_dict)
            try:
                outcomes = load_in_workers(self, _load_worker, [(copy_state(state_dict[name]),) for name in names])
            except WorkerError as error:
                raise ValueError(f"The state does not fit, so nothing was loaded. {error}") from error
            self._flush_trajectory_assembly()
            pending_trajectories.forget(self)
            # Last, as the workers may share the policy's tensors and have saved older values.
            load_parts(_parts(self, with_episodes=all(exact for exact, _ in outcomes)), record)
            setattr(self, IS_ANOTHER_RUN, all(another for _, another in outcomes))
            if record and not isinstance(self, MultiSyncCollector):
                resume_warning.warn(
                    "An asynchronous collector does not resume exactly: the batches that were on their way at the save "
                    "are skipped, and workers deliver in any order. Use a MultiSyncCollector for that."
                )
            if record:
                on_success(changed_results, FIX)
            on_success(restart_workers, self, False)

    @fix(FIX)
    def reset(self, upstream: Upstream, reset_idx: Sequence[bool] | None = None) -> None:
        pending_trajectories.forget(self)  # as upstream drops those that it holds
        upstream(reset_idx)


class MultiSyncCollectorResume(MultiSyncCollector):
    @fix(FIX)
    def iterator(self, upstream: Upstream) -> Iterator[TensorDictBase]:
        _LearnersStreams(self).take_effect()
        for batch in upstream():
            pending_trajectories.hand_back(self, batch)
            yield batch
            _LearnersStreams(self).take_effect()


class _LearnersStreams(Streams):
    """The main process draws none of the noise, but a loop that saves only its collector samples its buffer there."""

    def _devices(self) -> tuple[torch.device | None, ...]:
        return tuple(started_devices())


def _parts(collector: Any, with_episodes: bool) -> dict[str, Stateful]:
    parts: dict[str, Stateful] = {}
    # The next update overwrites the workers' policies, and their exploration schedules, with this one.
    if isinstance(collector.policy, torch.nn.Module):
        parts["original_policy"] = collector.policy
    # An asynchronous worker is a batch ahead, so what the main process holds of its trajectory would have a gap.
    if with_episodes and isinstance(collector, MultiSyncCollector):
        parts["trajectories"] = pending_trajectories.PendingTrajectories(collector)
        parts["random"] = _LearnersStreams(collector)
    return parts


def _state_while_paused(collector: Any, upstream: Upstream) -> OrderedDict:
    """Upstream's request kills a paused worker, and a trainer pauses its collector in order to save."""
    workers = call_in_workers(collector, _save_worker)
    with shadowed(collector, num_workers=0):
        state = upstream()
    state.update({f"worker{index}": own for index, own in enumerate(workers)})
    state["traj_pool"] = collector._traj_pool.state_dict()
    return state


def _save_worker(worker: Any) -> dict[str, Any]:
    return {key: value for key, value in copy_state(worker.state_dict()).items() if key != "traj_pool"}


def _load_worker(worker: Any, state: Mapping[str, Any]) -> tuple[bool, bool]:
    guard(worker)
    worker.load_state_dict({"env_state_dict": {}, **state})  # a worker's reply leaves out an empty dict
    return IS_ANOTHER_RUN in vars(worker) and worker._resumes_mid_episode(), vars(worker).get(IS_ANOTHER_RUN, False)
