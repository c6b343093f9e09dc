"""What each backend can do. Outside the simulator, no other file names one."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch

CPU = torch.device("cpu")
IN_TREE = ("cuda", "xpu", "mps")
_SWITCHES = ["deterministic_algorithms", "mkldnn_enabled", "cudnn_enabled", "cudnn_deterministic"]
_SWITCHES += [f"{kernel}_sdp_enabled" for kernel in ("flash", "mem_efficient", "cudnn", "math")]
_SWITCHES += ["sdp_priority_order", "math_sdp_allow_fp16_bf16_reduction"]
_KERNEL_SETTINGS = [getattr(torch._C, f"_get_{name}") for name in _SWITCHES]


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


def started_devices() -> list[torch.device]:
    """The devices of every backend that says it has been started."""
    names = (name for name in (*IN_TREE, out_of_tree_name()) if hasattr(getattr(torch, name, None), "is_initialized"))
    return [device for name in names for device in devices_in_use(name)]


def devices_named(names: Collection[str]) -> list[torch.device]:
    """Those of the named accelerators that this machine has. No backend is started."""
    kinds = {name.partition(":")[0] for name in names} & {*IN_TREE, out_of_tree_name()}
    counts = {kind: getattr(torch, kind).device_count() for kind in kinds if hasattr(torch, kind)}
    return [torch.device(kind, i) for kind, count in counts.items() for i in range(count) if f"{kind}:{i}" in names]


def usable(device: torch.device) -> torch.device:
    """The device if this machine has it, and else the CPU."""
    backend: Any = getattr(torch, device.type, None)
    there = backend is not None and backend.is_available() and (device.index or 0) < backend.device_count()
    return device if there else CPU


def named(device: str) -> torch.device:
    try:
        return torch.device(device)
    except RuntimeError:  # a backend that this process has not registered
        return CPU


def start(name: str) -> None:
    """Start a backend. Until then CUDA and XPU queue a seed, and apply it after a state that was set later."""
    if name in ("cuda", "xpu"):
        getattr(torch, name).init()


@contextlib.contextmanager
def full_float32() -> Iterator[None]:
    """By default, cuDNN rounds the inputs of convolutions and recurrent layers to a mantissa of 10 bits."""
    with contextlib.ExitStack() as undo:
        backends: Any = torch.backends
        for kernels in (backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul):
            undo.callback(setattr, kernels, "fp32_precision", kernels.fp32_precision)
            kernels.fp32_precision = "ieee"
        yield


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


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.compiler.is_compiling() and torch.cuda.is_current_stream_capturing()


def is_any_captured() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def kernel_choices() -> list[Any]:
    """The settings by which torch picks the operators that a call comes to."""
    return [read() for read in _KERNEL_SETTINGS]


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
