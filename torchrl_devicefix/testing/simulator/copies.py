"""The kernels that copy to, from and between the simulated devices."""

from __future__ import annotations

from typing import Any

import torch

from torchrl_devicefix.devices.backends import CPU
from torchrl_devicefix.diagnostics.traffic import as_tensor
from torchrl_devicefix.testing.simulator import capture, in_flight, layouts, memory, options, tally, waits
from torchrl_devicefix.testing.simulator.memory import DEVICE, on_device, to_host


def allocated(host: torch.Tensor, device: torch.device) -> torch.Tensor:
    options.check_dtype(host.dtype, device)
    return memory.to_device(host, device)


def copy(target: torch.Tensor, source: Any, non_blocking: bool = False) -> torch.Tensor:
    __tracebackhide__ = True
    with torch._C.DisableTorchFunction():
        source = as_tensor(source)
        host_side = next((side for side in (source, target) if side.is_cpu), None)
        if graph := _start(source, target.device, non_blocking, host_side is None or memory.is_pinned(host_side)):
            return graph.record(_copy, (target, source), {}, [target])
        if target.is_cpu and in_flight.copies:
            in_flight.land_before(target, upload=False)
        _copy(target, source)
        # CUDA stages a download into pageable memory, and returns only when it is there.
        if non_blocking and target.is_cpu and (source.device == DEVICE or memory.is_pinned(target)):
            _arrive_late(target)
    return target


def to_copy(source: Any, *, device: Any = None, non_blocking: bool = False, **kwargs: Any) -> torch.Tensor:
    __tracebackhide__ = True
    with torch._C.DisableTorchFunction():
        source = as_tensor(source)
        device = memory.device_named(device) or device or source.device
        pinned = kwargs.pop("pin_memory", False) or non_blocking
        is_direct = memory.is_pinned(source) if source.is_cpu else pinned or device in memory.slots
        graph = _start(source, device, non_blocking, is_direct)
        result = graph.record(_to_copy, (source, device), kwargs) if graph else _to_copy(source, device, **kwargs)
        if not layouts.is_dense(result):
            return result
        if non_blocking and result.is_cpu and not graph:
            _arrive_late(result)
        return memory.pin(result) if pinned and result.is_cpu else result


def _start(source: torch.Tensor, target: torch.device, non_blocking: bool, is_direct: bool) -> capture.Recording | None:
    """Wait if the copy does, and return the graph that is to record it. A direct copy touches no pageable memory."""
    __tracebackhide__ = True
    memory.claim_for_this_process()
    device = source.device if on_device(source) else target
    graph = None if device == DEVICE else capture.current()
    if not source.numel() or not (source.is_cpu or target.type == CPU.type):
        tally.count(tally.OPERATORS)
        return graph
    tally.count(tally.UPLOADS if source.is_cpu else tally.DOWNLOADS)
    if graph and not is_direct:
        raise RuntimeError(
            "Cannot copy between CPU and CUDA tensors during CUDA graph capture unless the CPU tensor is pinned. "
            "Please use tensor.pin_memory() or allocate the tensor with pin_memory=True."
        )
    if not non_blocking:
        waits.wait(device)
    elif source.is_cpu and not graph and layouts.is_dense(source):
        in_flight.land_before(source, upload=True)
        if is_direct and (device != DEVICE or "late_copies" in options.active):
            in_flight.watch(source)
    return graph


def _copy(target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    __tracebackhide__ = True
    (to_host(target) if on_device(target) else target).copy_(to_host(source) if on_device(source) else source)
    return target


def _to_copy(source: torch.Tensor, device: torch.device, **kwargs: Any) -> torch.Tensor:
    __tracebackhide__ = True
    stays = device in memory.slots
    host = to_host(source) if on_device(source) else source
    result = torch.ops.aten._to_copy.default(host, device=CPU if stays else device, **kwargs)
    return allocated(result, device) if stays else result


def _arrive_late(download: torch.Tensor) -> None:
    if "late_copies" in options.active:
        in_flight.hold_back(download)
