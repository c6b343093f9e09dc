"""What a sampler needs after its buffer has loaded, and the state of the schedulers of its parameters."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torchrl import data
from torchrl.data.replay_buffers import scheduler

from torchrl_devicefix.data import priorities
from torchrl_devicefix.data.layout import STATE, Layout
from torchrl_devicefix.state.host_copies import copy_state
from torchrl_devicefix.swap import Upstream, adds, fix

# Samplers of one family load each other's state. The first match counts.
_FAMILIES = (
    data.PrioritizedSampler,
    data.SliceSamplerWithoutReplacement,
    data.SamplerWithoutReplacement,
    data.ConsumingSampler,
    data.StreamingSliceSampler,
    data.StalenessAwareSampler,
    data.PromptGroupSampler,
)
_BY_SLOT = ("_sample_count", "_live_mask", "_slot_versions", "_position_recency")
_SLOTS = ("_sample_list", "_free_indices", "_pending_indices")
SETTINGS = ("drop_last", "max_sample_count")


def family_of(sampler: object) -> str:
    for family in _FAMILIES:
        if isinstance(sampler, family):
            return family.__name__
    inherited = type(sampler).state_dict in (data.RandomSampler.state_dict, data.SliceSampler.state_dict)  # type: ignore[attr-defined]
    return "stateless" if inherited else "custom"


def settle(sampler: Any, storage: Any, layout: Layout) -> None:
    """Make a loaded sampler fit the rows as they now lie, and the device that they are on."""
    if isinstance(sampler, data.SliceSampler):
        sampler._cache = {name: value for name, value in sampler._cache.items() if name.startswith("static")}
    if layout.shift:
        _reorder(sampler, layout, len(storage) // (layout.rows or 1))
    if getattr(sampler, "_sample_list", None) is not None and isinstance(sampler, data.SamplerWithoutReplacement):
        device = getattr(storage, "device", None)
        sampler._sample_list = sampler._sample_list.to("cpu" if device in (None, "auto") else device)


def restart(sampler: Any, storage: Any, writer: Any, oldest: int) -> None:
    """Show the rows to a sampler of another family than the saved one, as if they had just been written."""
    sampler._empty()
    if len(storage):
        rows = torch.arange(getattr(storage, "_len_along_dim0", len(storage))).roll(-oldest)
        index = writer._replicate_index(rows)
        sampler.mark_update(index, storage=storage)
        sampler.extend(index)


def _reorder(sampler: Any, layout: Layout, width: int) -> None:
    if isinstance(sampler, data.PrioritizedSampler):
        priorities.reorder(sampler, layout, width)
    elif isinstance(sampler, data.SliceSamplerWithoutReplacement):
        sampler._empty()  # it numbers the trajectories in the order of their slots
    elif isinstance(sampler, _FAMILIES):
        own = vars(sampler)
        own |= {name: layout.reordered(own[name], width) for name in _BY_SLOT if own.get(name) is not None}
        own |= {name: layout.renumbered(own[name], width) for name in _SLOTS if own.get(name) is not None}
        if "_queued_slices" in own:
            own["_queued_slices"] = deque((layout.renumbered(slots), rest) for slots, rest in own["_queued_slices"])


def _on_host(self: Any, upstream: Upstream) -> dict[str, Any]:
    return copy_state(upstream())


class SavedConsumingSampler(data.ConsumingSampler):
    state_dict = fix(STATE)(_on_host)  # upstream's holds the tensors that the next sample changes


class SavedEpoch(data.SamplerWithoutReplacement):
    state_dict = fix(STATE)(_on_host)


class SavedScheduler(scheduler.ParameterScheduler):
    @fix(STATE)
    def state_dict(self, upstream: Upstream) -> dict[str, Any]:
        """Its function is a setting, which no checkpoint can hold."""
        state = {name: value for name, value in upstream().items() if not callable(value)}
        return {name: value.item() if isinstance(value, np.generic) else value for name, value in state.items()}


class SavedSchedulerList(scheduler.SchedulerList):
    @adds(STATE)
    def state_dict(self) -> dict[str, Any]:
        return {"schedulers": [member.state_dict() for member in self.schedulers]}

    @adds(STATE)
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if (count := len(state_dict["schedulers"])) != len(self.schedulers):
            raise ValueError(f"The state is that of {count} schedulers, and this list has {len(self.schedulers)}.")
        for member, state in zip(self.schedulers, state_dict["schedulers"], strict=True):
            member.load_state_dict(state)
