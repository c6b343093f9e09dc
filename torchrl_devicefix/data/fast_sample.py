"""A buffer samples a tensor storage in one pass. The sampler draws as it does on stock."""

from __future__ import annotations

from typing import Any

import torch
from tensordict import TensorDict
from torchrl import data
from torchrl.data.replay_buffers.replay_buffers import base
from torchrl.data.replay_buffers.storages.utils import _collate_id

from torchrl_devicefix.data.gathering import gathered
from torchrl_devicefix.swap import Fix, StandIn, Upstream, fix
from torchrl_devicefix.swap.gate import Together

FIX = Fix(
    "buffers.fast_sample",
    "Sampling a tensor storage goes through all its tensors twice, and through tensordict's general indexing.",
    remedy="The same batch is gathered in one pass.",
)
_GET = StandIn(FIX, data.TensorStorage, wraps=("get",))
_READING = ("get", "__len__", "_len_along_dim0", "_rand_given_ndim", "_rand_given_ndim_impl")
_STORAGES = {
    cls: StandIn(FIX, cls, *_READING) for cls in (data.TensorStorage, data.LazyTensorStorage, data.LazyMemmapStorage)
}
# These give a plain index, and only tensors beside it.
_SAMPLERS = {
    cls: StandIn(FIX, cls, "sample", "_set_sample_names")
    for cls in (data.RandomSampler, data.SamplerWithoutReplacement, data.PrioritizedSampler)
}
_BUFFERS = {
    cls: StandIn(FIX, cls, "sample", "_sample", "_increment_counter")
    for cls in (
        data.ReplayBuffer,
        data.PrioritizedReplayBuffer,
        data.TensorDictReplayBuffer,
        data.TensorDictPrioritizedReplayBuffer,
    )
}
_GATES: dict[type, StandIn] = {**_STORAGES, **_SAMPLERS, **_BUFFERS}
_GATES[data.Storage] = StandIn(FIX, data.Storage, "_rand_given_ndim")
_gate_for: dict[tuple[type, ...], Together] = {}


class GathersRows(data.TensorStorage):
    @fix(FIX)
    def get(self, upstream: Upstream, index: Any) -> Any:
        may_gather = not torch.compiler.is_compiling() and self.initialized and _GET.holds(self)
        if may_gather and (batch := gathered(self._storage, index, self._len_along_dim0)) is not None:
            return batch
        return upstream(index)


class SamplesDirectly(data.ReplayBuffer):
    @fix(FIX)
    def sample(self, upstream: Upstream, *args: Any, **kwargs: Any) -> Any:
        is_ours = not torch.compiler.is_compiling() and not isinstance(self, data.TensorDictReplayBuffer)
        if not is_ours or not (request := _request(self, *args, **kwargs)):
            return upstream(*args, **kwargs)
        size, return_info = request
        batch, info = _draw(self, size)
        return (batch, _on(self._storage.device, info)) if return_info else batch


class SamplesTensorDictsDirectly(data.TensorDictReplayBuffer):
    @fix(FIX)
    def sample(self, upstream: Upstream, *args: Any, **kwargs: Any) -> Any:
        request = not torch.compiler.is_compiling() and _request(self, *args, **kwargs)
        if not request or type(rows := self._storage._storage) is not TensorDict or len(rows._batch_size) != 1:
            return upstream(*args, **kwargs)
        size, return_info = request
        batch, info = _draw(self, size)
        for key, value in (info := _on(self._storage.device, info)).items():
            batch.set(key, value)
        return (batch, info) if return_info else batch


def _request(
    buffer: Any, /, batch_size: Any = None, return_info: bool = False, *others: Any, **options: Any
) -> tuple[int, bool] | None:
    """The size of the batch, and whether its info is wanted. ``None`` if there is more to do than to draw and read."""
    state = vars(buffer)
    if (
        others
        or options
        or type(buffer) not in _BUFFERS
        or (state.get("_delayed_init") and not state.get("_initialized"))
    ):
        return None
    if buffer._prefetch or buffer._pin_memory or buffer._service_shutdown or not state.get("_sync", True):
        return None
    size = buffer._batch_size if batch_size is None else batch_size
    if type(size) is not int or buffer._batch_size not in (None, size):
        return None
    storage, sampler, transform = buffer._storage, buffer._sampler, buffer._transform
    if type(storage) not in _STORAGES or not storage.initialized or storage.ndim != 1 or type(sampler) not in _SAMPLERS:
        return None
    if buffer._sample_unit is not None or buffer._collate_fn is not _collate_id or buffer._writer.tracks_generations:
        return None
    if transform is not None and len(transform):
        return None
    if not _runs_reviewed_code(buffer, storage, sampler):
        return None
    with buffer._futures_lock:
        return (size, return_info) if buffer._sample_dependency is None else None


def _runs_reviewed_code(buffer: Any, storage: Any, sampler: Any) -> bool:
    kinds = type(buffer), type(storage), type(sampler)
    if (gate := _gate_for.get(kinds)) is None:
        classes = [cls for kind in kinds for cls in kind.__mro__ if cls in _GATES]
        gate = _gate_for[kinds] = Together(*((_GATES[cls], cls) for cls in classes))
    is_free = gate.methods.isdisjoint
    return gate.holds() and is_free(buffer.__dict__) and is_free(storage.__dict__) and is_free(sampler.__dict__)


def _draw(buffer: Any, size: int) -> tuple[Any, dict[str, torch.Tensor]]:
    storage, sampler = buffer._storage, buffer._sampler
    with buffer._replay_lock, buffer._write_lock:
        if (length := storage._len) and type(sampler) is data.RandomSampler:
            index, info = torch.randint(length, (size,), generator=storage._rng, device=storage.device), {}
        else:
            index, info = sampler.sample(storage, size)
        rows = index if index.device == storage.device else base._storage_index(index, storage)
        if (batch := gathered(storage._storage, rows, length)) is None:
            batch = storage.get(rows)
    if type(buffer._sample_call_count_value) is int:
        with buffer._readiness_condition:
            buffer._sample_call_count_value += 1
            buffer._sampled_item_count_value += index.numel()
    else:  # they are shared with other processes
        buffer._increment_counter("_sample_call_count_value", 1)
        buffer._increment_counter("_sampled_item_count_value", index.numel())
    info["index"] = index
    return batch, info


def _on(device: Any, info: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {key: value if device is None or value.device == device else value.to(device) for key, value in info.items()}
