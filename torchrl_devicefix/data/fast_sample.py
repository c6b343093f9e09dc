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

FIX = Fix(
    "buffers.fast_sample",
    "Sampling a tensor storage goes through all its tensors twice, and through tensordict's general indexing.",
    remedy="The same batch is gathered in one pass.",
)
_STORAGES = (data.TensorStorage, data.LazyTensorStorage, data.LazyMemmapStorage)
_GET = StandIn(FIX, data.TensorStorage, wraps=("get",))
# These give a plain index, and only tensors beside it.
_SAMPLERS = {
    cls: StandIn(FIX, cls, "sample", "_set_sample_names")
    for cls in (data.RandomSampler, data.SamplerWithoutReplacement, data.PrioritizedSampler)
}
_BUFFERS = {
    cls: StandIn(FIX, cls, "_sample", wraps=("sample",))
    for cls in (
        data.ReplayBuffer,
        data.PrioritizedReplayBuffer,
        data.TensorDictReplayBuffer,
        data.TensorDictPrioritizedReplayBuffer,
    )
}
_BASES = {cls: [_BUFFERS[parent] for parent in cls.__mro__[1:] if parent in _BUFFERS] for cls in _BUFFERS}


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
    state, kind = vars(buffer), type(buffer)
    if others or options or kind not in _BUFFERS or (state.get("_delayed_init") and not state.get("_initialized")):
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
    if not _BUFFERS[kind].holds(buffer) or not _SAMPLERS[type(sampler)].holds(sampler):
        return None
    for gate in _BASES[kind]:
        if not gate.holds(gate.target):
            return None
    with buffer._futures_lock:
        return (size, return_info) if buffer._sample_dependency is None else None


def _draw(buffer: Any, size: int) -> tuple[Any, dict[str, torch.Tensor]]:
    storage = buffer._storage
    with buffer._replay_lock, buffer._write_lock:
        index, info = buffer._sampler.sample(storage, size)
        batch = storage.get(index if index.device == storage.device else base._storage_index(index, storage))
    buffer._increment_counter("_sample_call_count_value", 1)
    buffer._increment_counter("_sampled_item_count_value", index.numel())
    return batch, {**info, "index": index}


def _on(device: Any, info: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {key: value if device is None or value.device == device else value.to(device) for key, value in info.items()}
