"""Makes the simulated device pose as CUDA, for the rest of the process and in its workers."""

from __future__ import annotations

import os

import torch
import torch._dynamo  # its import checks the functions that are about to be replaced

from torchrl_devicefix.swap.inheritance import repeat_in_workers
from torchrl_devicefix.testing.simulator import memory
from torchrl_devicefix.testing.simulator.cuda import (
    arguments,
    autocast,
    cudnn,
    runtime,
    streams,
    tensors,
    tracing,
    unsupported,
)
from torchrl_devicefix.testing.simulator.registration import simulated_device

_libraries: list[torch.library.Library] = []


def as_cuda(gpus: int | None) -> torch.device:
    """Pose as ``gpus`` devices, and return the first. The simulated device must be registered."""
    count = gpus or runtime.installed_count() or 1
    if count != runtime.installed_count() and torch.cuda.is_initialized():
        raise RuntimeError(f"CUDA has already started in this process, so it is too late to pose as {count} GPU(s).")
    for index in range(count, runtime.installed_count()):
        del memory.names[memory.slots.pop(torch.device("cuda", index))]
    for index in range(count):
        name, slot = torch.device("cuda", index), torch.device(memory.NAME, index + 1)
        memory.slots[name], memory.names[slot] = slot, name
    if not _libraries:
        runtime.visible_at_start = os.environ.get("CUDA_VISIBLE_DEVICES")
        for part in (runtime, arguments, tensors, streams, cudnn, unsupported, tracing):
            part.register()
        _libraries.extend((autocast.register(), arguments.catch_other_factories()))
        repeat_in_workers(_set_up_worker, lambda: (runtime.installed_count(), runtime.visible_at_start))
    return torch.device("cuda", 0)


def _set_up_worker(gpus: int, visible_at_start: str | None) -> None:
    simulated_device(as_cuda=True, gpus=gpus)
    runtime.visible_at_start = visible_at_start
