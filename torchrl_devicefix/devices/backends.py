"""What each backend can do. Outside the simulator, no other file names one."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

CPU = torch.device("cpu")
IN_TREE = ("cuda", "xpu", "mps")


def is_accelerator(device: torch.device | None) -> bool:
    return device is not None and device.type not in ("cpu", "meta")


def out_of_tree_name() -> str:
    return torch._C._get_privateuse1_backend_name()


def devices_in_use(name: str) -> list[torch.device]:
    """The devices of a backend, if it has been started. Asking one that has not would start it."""
    backend: Any = getattr(torch, name, None)
    if backend is None or not getattr(backend, "is_initialized", backend.is_available)():
        return []
    return [torch.device(name, index) for index in range(backend.device_count())]


def is_process_private(device: torch.device | None) -> bool:
    """Whether this is an accelerator whose memory another process cannot map."""
    return device is not None and is_accelerator(device) and device.type != "cuda"


def stages_uploads(device: torch.device) -> bool:
    """Whether a non-blocking upload takes its source at once, and later work on the device comes after it."""
    return device.type == "cuda"


def keeps_upload_sources(device: torch.device) -> bool:
    """Whether the source of a non-blocking upload may be dropped while it is in flight."""
    return device.type != "mps"


def assigns_numbers_from_host(device: torch.device) -> bool:
    """Whether ``tensor[index] = number`` wraps the number in a host tensor. Other backends make one on the device."""
    return device.type == "cuda"


def is_being_captured(tensor: torch.Tensor) -> bool:
    """Whether work on this tensor is being recorded into a graph, instead of run."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def torchrl_waits_for(device: torch.device | None, in_collectors: bool = False) -> bool:
    return device is not None and (device.type in ("cuda", "mps") or (in_collectors and device.type == "npu"))


def torchrl_finds_a_wait_for_uploads() -> bool:
    return torch.backends.mps.is_available()


def wait_for(device: torch.device | None) -> None:
    """Block until the copies and kernels queued on an accelerator are done."""
    if device is None or not is_accelerator(device):
        return
    synchronize = torch.get_device_module(device).synchronize
    if device.index is None or device.type == "mps":  # MPS takes no argument
        synchronize()
    else:
        synchronize(device)


def wait_for_copies(sources: Iterable[torch.device | None], destination: torch.device | None) -> None:
    """Block until non-blocking copies from ``sources`` can be read at ``destination``, and their sources reused."""
    if destination is None:
        return
    others = {source for source in sources if source is not None and source != destination}
    if stages_uploads(destination):
        others = {source for source in others if source.type != destination.type}
    elif others:
        others.add(destination)
    for device in others:
        wait_for(device)
