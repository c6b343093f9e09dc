"""The sampler that CatFrames makes for a replay buffer. It draws the N rows that end at a step."""

from __future__ import annotations

from typing import Any

import torch
import torchrl.envs
from torch import Tensor
from torchrl.data import SliceSampler

from torchrl_devicefix.swap import Fix, Upstream, changed_results, fix

FIX = Fix(
    "catframes.sampler",
    "The sampler that CatFrames makes never draws the first N - 1 steps of an episode.",
    remedy="It draws them too, with the stacks that the env gave.",
)

# On the sampler: the key that ends an episode for the transform.
_STACKING = "_stacks_frames"


class SampledCatFrames(torchrl.envs.CatFrames):
    @fix(FIX)
    def make_rb_transform_and_sampler(self, upstream: Upstream, batch_size: int, **sampler_kwargs: Any) -> Any:
        transform, sampler = upstream(batch_size, **sampler_kwargs)
        if not self.future and not any(sampler.span):
            vars(sampler)[_STACKING] = ("next", self.done_key)
        return transform, sampler


class FirstSteps(SliceSampler):
    @fix(FIX)
    def _sample_slices(
        self,
        upstream: Upstream,
        lengths: Tensor,
        starts: Tensor,
        stops: Tensor,
        frames: int,
        count: int,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if _STACKING not in vars(self):
            return upstream(lengths, starts, stops, frames, count, *args, **kwargs)
        storage, device = kwargs["storage"], lengths.device
        done_key, rows = vars(self)[_STACKING], storage[:]
        done = _flags(rows.get(done_key), storage.ndim).to(device)
        # Rows that end an episode stand in for the missing ones, so that the transform pads as the env did.
        ends = stops[done[stops.unbind(-1)]]
        whole = _begins_an_episode(self, storage, rows, starts, done) & (len(ends) > 0)
        skipped = torch.where(whole, 0, frames - 1)
        drawable = (lengths > skipped).nonzero()[:, 0]
        if not len(drawable):
            return upstream(lengths, starts, stops, frames, count, *args, **kwargs)
        changed_results(FIX)
        chosen = drawable[torch.randint(len(drawable), (count,), device=device, generator=self._rng)]
        steps = (lengths - skipped)[chosen]
        last = skipped[chosen] + (torch.rand(count, device=device, generator=self._rng) * steps).long().minimum(
            steps - 1
        )
        offsets = last[:, None] + torch.arange(1 - frames, 1, device=device)
        index = starts[chosen, None].repeat(1, frames, 1)
        index[..., 0] = (index[..., 0] + offsets) % len(done)
        if len(ends):
            index = torch.where(offsets[..., None] < 0, ends[0], index)
        return self._finalize_index(
            index=index.flatten(0, 1),
            num_slices=count,
            seq_length=frames,
            target_seq_length=None,
            mask_flat=None,
            storage=storage,
        )


def _begins_an_episode(sampler: Any, storage: Any, rows: Any, starts: Tensor, done: Tensor) -> Tensor:
    """A trajectory in a storage may also begin where its older steps were overwritten, or where a batch began."""
    at, device = starts.unbind(-1), starts.device
    if (is_init := rows.get("is_init", None)) is not None:
        return _flags(is_init, storage.ndim).to(device)[at]
    if (step_count := rows.get("step_count", None)) is not None:
        return ~_flags(step_count, storage.ndim).to(device)[at]
    newest = storage._last_cursor_index
    age = (at[0] - (newest + 1 if newest is not None and storage._is_full else 0)) % len(done)
    writes = max((getattr(buffer._writer, "_write_count", 0) for buffer in storage._attached_entities), default=0)
    whole = torch.where(age == 0, writes <= len(done), done[(at[0] - 1, *at[1:])])
    if sampler._fetch_traj and (ids := rows.get(sampler.traj_key, None)) is not None:
        names, group = ids.to(device)[at].reshape(len(starts), -1).unique(dim=0, return_inverse=True)
        whole &= age == age.new_zeros(len(names)).scatter_reduce(0, group, age, "amin", include_self=False)[group]
    return whole


def _flags(values: Tensor, ndim: int) -> Tensor:
    return values.reshape(*values.shape[:ndim], -1).any(-1)
