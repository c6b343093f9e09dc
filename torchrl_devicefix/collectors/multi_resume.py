"""Saving and loading a multi-process collector. Each worker's Collector keeps its own running episodes."""

from __future__ import annotations

import contextlib
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import torch
from tensordict import TensorDictBase
from torchrl.collectors import Collector, MultiAsyncCollector, MultiCollector, MultiSyncCollector

from torchrl_devicefix.collectors import record as records
from torchrl_devicefix.collectors import unfinished
from torchrl_devicefix.collectors.resume import rehearse_load
from torchrl_devicefix.placement.host_state import copy_state
from torchrl_devicefix.placement.packed_record import UnsafeRecordError
from torchrl_devicefix.placement.shadowing import shadowed
from torchrl_devicefix.swap import Upstream, adds, fix

FIX = "collectors.resume_workers"


class MultiCollectorResume(MultiCollector):
    @fix(FIX)
    def state_dict(self, upstream: Upstream) -> OrderedDict:
        with _interrupting_workers(self, keep_batch=True):
            state = _state_while_paused(self, upstream) if _is_paused(self) else upstream()
        with contextlib.suppress(UnsafeRecordError):  # a lazy policy, say; the workers' records are what counts
            records.write(state, _record(self))
        return state

    @fix(FIX)
    def load_state_dict(self, upstream: Upstream, state_dict: OrderedDict) -> None:
        names = [f"worker{index}" for index in range(self.num_workers)]
        record = records.read(state_dict, tuple(names))
        if f"worker{self.num_workers}" in state_dict:
            raise ValueError(f"The collector's state is of more workers than the {self.num_workers} here.")
        worker_records = [records.read(state_dict[name]) for name in names]
        weights = record["original_policy"] if record and isinstance(self.policy, torch.nn.Module) else None
        with _interrupting_workers(self, keep_batch=False), contextlib.ExitStack() as undo:
            with shadowed(self, running=False):
                before = self.state_dict()
            undo.callback(_load_counters, self, upstream, before)
            _load_counters(self, upstream, state_dict)
            _rehearse_workers(self, state_dict)
            if weights is not None:
                _rehearse_weights(self.policy, weights)
            _load_workers(self, state_dict, before)
            undo.pop_all()
        if weights is not None:  # last, as the workers may share these tensors and have saved older values
            self.policy.load_state_dict(weights)
        self._flush_trajectory_assembly()
        exact = all(own is not None and own["carrier"] is not None for own in worker_records)
        unfinished.load(self, record["trajectories"] if record and exact else None)


class WorkerResume(Collector):
    @adds(FIX)
    def _misfits_of(self, state: Mapping[str, Any]) -> list[Exception]:
        """A list, because a worker replies with a bare exception when it lacks this method."""
        try:
            rehearse_load(self, state)
        except Exception as error:
            return [error]
        return []


class MultiSyncCollectorResume(MultiSyncCollector):
    @fix(FIX)
    def iterator(self, upstream: Upstream) -> Iterator[TensorDictBase]:
        for batch in upstream():
            unfinished.hand_back(self, batch)
            yield batch


def _record(collector: Any) -> dict[str, Any]:
    policy = collector.policy
    return {
        # The next update overwrites the workers' policies, and their exploration schedules, with this one.
        "original_policy": copy_state(policy.state_dict()) if isinstance(policy, torch.nn.Module) else None,
        # An asynchronous worker is a batch ahead, so what the main process holds of its trajectory would have a gap.
        "trajectories": unfinished.save(collector) if isinstance(collector, MultiSyncCollector) else None,
    }


def _is_paused(collector: Any) -> bool:
    return vars(collector).get("_running_free") is False  # it is set once the collector has been started


def _state_while_paused(collector: Any, upstream: Upstream) -> OrderedDict:
    """Upstream's request kills a paused worker, and a trainer pauses its collector in order to save."""
    workers = copy_state(collector.map_fn("state_dict"))
    with shadowed(collector, num_workers=0):
        state = upstream()
    for index, own in enumerate(workers):
        own.pop("traj_pool", None)
        state[f"worker{index}"] = own
    state["traj_pool"] = collector._traj_pool.state_dict()
    return state


def _load_counters(collector: Any, upstream: Upstream, state: Mapping[str, Any]) -> None:
    with shadowed(collector, num_workers=0):
        upstream({key: value for key, value in state.items() if key != "traj_pool"})


def _rehearse_workers(collector: Any, state: Mapping[str, Any]) -> None:
    """Ask before any worker loads: one whose env cannot save its simulation has no way back into its episode."""
    for index in range(collector.num_workers):
        errors = _hand_state(collector, index, "_misfits_of", state)
        if isinstance(errors, list) and errors:
            _refuse(index, errors[0])


def _rehearse_weights(policy: torch.nn.Module, weights: Mapping[str, Any]) -> None:
    before = copy_state(policy.state_dict())
    try:
        policy.load_state_dict(weights)
    finally:
        policy.load_state_dict(before)


def _load_workers(collector: Any, state: Mapping[str, Any], before: Mapping[str, Any]) -> None:
    _load_pool(collector, state)
    for index in range(collector.num_workers):
        if isinstance(reply := _hand_state(collector, index, "load_state_dict", state), Exception):
            _load_pool(collector, before)
            for loaded in range(index):
                _hand_state(collector, loaded, "load_state_dict", before)
            _refuse(index, reply)


def _refuse(index: int, error: Exception) -> NoReturn:
    raise ValueError(f"Worker {index} cannot load its state, so nothing was loaded: {error}") from error


def _load_pool(collector: Any, state: Mapping[str, Any]) -> None:
    if state.get("traj_pool") is not None:
        collector._traj_pool.load_state_dict(state["traj_pool"])


def _hand_state(collector: Any, index: int, method: str, state: Mapping[str, Any]) -> Any:
    """Use the one message whose failure a worker survives.

    Workers take turns because they share weights: one would otherwise undo its load to what another had half loaded.
    """
    own = {"env_state_dict": {}, **copy_state(state[f"worker{index}"])}  # a worker's reply leaves out an empty dict
    collector.pipes[index].send(((method, (own,), {}), "cascade_execute"))
    return collector._recv_and_check(collector.pipes[index], worker_idx=index)[0]


@contextlib.contextmanager
def _interrupting_workers(collector: Any, keep_batch: bool) -> Iterator[None]:
    """A message makes an asynchronous worker drop the batch it is on and wait for an order that would never come."""
    try:
        yield
    finally:
        if isinstance(collector, MultiAsyncCollector) and collector.running and not collector.closed:
            _set_workers_going(collector, keep_batch)


def _set_workers_going(collector: Any, keep_batch: bool) -> None:
    idle = set(range(collector.num_workers))
    if collector.queue_out.full():  # it holds one batch, whose worker gets its next order when that is taken
        if keep_batch:
            collector.queue_out.put(delivered := collector.queue_out.get())
            idle.remove(delivered[0] if isinstance(delivered[0], int) else delivered[0][1])
        else:
            collector._get_from_queue()
    order = "continue_random" if collector._should_use_random_frames() else "continue"
    for index in idle:
        collector.pipes[index].send((index, order))
