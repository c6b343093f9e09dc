"""Makes the simulated device pose as CUDA, for the rest of the process and in its workers."""

from __future__ import annotations

import os

import torch
import torch._dynamo  # its import checks the functions that are about to be replaced

from torchrl_devicefix.swap.inheritance import repeat_in_workers
from torchrl_devicefix.testing.simulator import children, frames, memory, usage
from torchrl_devicefix.testing.simulator.cuda import (
    arguments,
    attention,
    autocast,
    cudnn,
    fourier,
    ray_nodes,
    runtime,
    streams,
    tensors,
    tracing,
    unsupported,
)
from torchrl_devicefix.testing.simulator.registration import pose_at_start

_libraries: list[torch.library.Library] = []


def as_cuda(gpus: int | None, capacity: int | None) -> torch.device:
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
        for part in (runtime, arguments, tensors, streams, cudnn, fourier, unsupported, tracing, ray_nodes):
            part.register()
        _libraries.extend((autocast.register(), attention.register(), arguments.catch_other_factories()))
        if torch.distributed.is_available():
            from torchrl_devicefix.testing.simulator.cuda import collectives, process_groups, remote_calls

            process_groups.register()
            remote_calls.register()
            _libraries.extend((collectives.register(), *arguments.pin_for_native_code()))
        frames.hide_from_dynamo()
        repeat_in_workers(set_up_worker, _settings)
    usage.capacity = capacity or usage.capacity
    children.pass_on(pose=_settings())
    return torch.device("cuda", 0)


def set_up_worker(gpus: int, capacity: int, visible_at_start: str | None) -> None:
    pose_at_start(gpus, capacity)
    runtime.visible_at_start = visible_at_start
    children.pass_on(pose=_settings())


def _settings() -> tuple[int, int, str | None]:
    return runtime.installed_count(), usage.capacity, runtime.visible_at_start
