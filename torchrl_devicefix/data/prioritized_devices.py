"""Prioritized samplers whose trees are on the host while the rows are on an accelerator."""

from __future__ import annotations

from typing import Any

import torch
from torchrl import data
from torchrl.data.replay_buffers.samplers import prioritized

from torchrl_devicefix.devices.backends import is_accelerator
from torchrl_devicefix.swap import Fix, Upstream, fix
from torchrl_devicefix.swap.steering import shadowed

FIX = Fix(
    "buffers.prioritized_devices",
    "Prioritized sampling fails with slices or a generator on an accelerator.",
    remedy="They are drawn where the priorities are, and read where the rows are.",
)


class TreesOnTheHost(data.PrioritizedSampler):
    @fix(FIX)
    def _tree_device_from_storage(self, upstream: Upstream, storage: Any) -> torch.device | None:
        """Upstream follows a storage to a GPU even if its extension has no trees for one, and then raises."""
        return upstream(None if prioritized.CudaSumSegmentTreeFp32 is None else storage)

    @fix(FIX)
    def sample(self, upstream: Upstream, storage: Any, batch_size: int) -> Any:
        generator = self._rng
        if generator is None or not is_accelerator(generator.device):
            return upstream(storage, batch_size)
        self._maybe_init_from_storage(storage)
        if is_accelerator(self.device):
            return upstream(storage, batch_size)
        # The buffer's generator stays the one that decides the samples, and that is saved.
        seed = int(torch.randint(2**62, (), generator=generator, device=generator.device))
        with shadowed(self, _rng=torch.Generator().manual_seed(seed)):
            return upstream(storage, batch_size)


class SlicesOnADevice(data.PrioritizedSliceSampler):
    @fix(FIX)
    def _get_stop_and_length(self, upstream: Upstream, storage: Any, fallback: bool = True) -> tuple[Any, ...]:
        return tuple(part.to(self.device) for part in upstream(storage, fallback))

    @fix(FIX)
    def _finalize_index(self, upstream: Upstream, *, storage: Any, **arguments: Any) -> Any:
        device = getattr(storage, "device", None)
        if isinstance(device, torch.device) and is_accelerator(device):
            arguments = {
                name: value.to(device) if torch.is_tensor(value) else value for name, value in arguments.items()
            }
        return upstream(storage=storage, **arguments)
