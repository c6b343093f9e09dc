"""Puts the simulated device into PyTorch's one slot for an outside backend. It cannot be taken out again."""

from __future__ import annotations

import functools
import threading
import warnings
from typing import Any

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from torchrl_devicefix.swap.inheritance import repeat_in_workers
from torchrl_devicefix.testing.simulator import (
    MOST_GPUS,
    compiling,
    device_module,
    frames,
    guard,
    in_flight,
    kernels,
    memory,
    options,
    storages,
)
from torchrl_devicefix.testing.simulator.generator import Generator
from torchrl_devicefix.testing.simulator.memory import DEVICE, NAME
from torchrl_devicefix.testing.simulator.sizes import parse_size

_FREE_SLOT = "privateuseone"

_lock = threading.RLock()
_libraries: tuple[torch.library.Library, ...] = ()
_too_late = False


def simulated_device(
    *, as_cuda: bool = False, gpus: int | None = None, gpu_memory: str | int | None = None
) -> torch.device:
    """Register the simulated device, in this process and in the workers that it spawns, and return it.

    Call it before the process's first backward pass. Further calls only return the device.

    Args:
        as_cuda: Also pose as CUDA, for the rest of the process, and return ``cuda:0``.
        gpus: How many CUDA devices to pose as. By default one, or as many as an earlier call asked for.
        gpu_memory: The size of each, as ``"8GB"`` or in bytes. By default 24 GiB, or what an earlier call asked for.

    Raises:
        RuntimeError: A backward pass has already run, or another backend holds PyTorch's PrivateUse1 slot.
    """
    global _too_late
    if gpus is not None and not (as_cuda and isinstance(gpus, int) and 1 <= gpus <= MOST_GPUS):
        raise ValueError(f"gpus needs as_cuda=True and a number from 1 to {MOST_GPUS}, but got {gpus!r}.")
    if gpu_memory is not None and not as_cuda:
        raise ValueError("gpu_memory needs as_cuda=True.")
    capacity = None if gpu_memory is None else parse_size(gpu_memory)
    with _lock:
        if not _libraries:
            _register(hides_real_gpus=as_cuda)
            _too_late = not _autograd_serves_device()
            guard.run_backward_in_the_callers_thread()
    if _too_late:
        raise RuntimeError(
            "The simulated device is registered too late: autograd counts its devices at the first backward pass, "
            "and this process has already run one. Call simulated_device() at the top of the script or of "
            "conftest.py, or use `torchrl-devicefix run --sim` or `pytest -p torchrl_devicefix.testing`."
        )
    if not as_cuda:
        return DEVICE
    from torchrl_devicefix.testing.simulator.cuda import pose

    with _lock:
        return pose.as_cuda(gpus, capacity)


def pose_at_start(gpus: int | None, gpu_memory: int | None) -> None:
    """For a process that has run nothing yet. It needs no trial backward pass, after which a fork could run none."""
    with _lock:
        if not _libraries:
            _register(hides_real_gpus=True)
            guard.run_backward_in_the_callers_thread()
    simulated_device(as_cuda=True, gpus=gpus, gpu_memory=gpu_memory)


def real_accelerator() -> torch.device | None:
    """The machine's own accelerator, if it has one that works."""
    found = torch.accelerator.current_accelerator(check_available=True)
    return None if found is None or torch.device(found.type, 0) in memory.slots else found


def _register(hides_real_gpus: bool) -> None:
    global _libraries
    holder = torch._C._get_privateuse1_backend_name()
    if holder != _FREE_SLOT or hasattr(torch, _FREE_SLOT):
        raise RuntimeError(
            f"The simulated device needs PyTorch's PrivateUse1 slot, and the backend {holder!r} already holds it. "
            f"Use the device {holder!r} instead, or a process that does not load that backend "
            "(TORCH_DEVICE_BACKEND_AUTOLOAD=0 keeps an installed one from loading)."
        )
    if (real := real_accelerator()) and not (hides_real_gpus and real.type == "cuda"):
        warnings.warn(
            f"PyTorch serves one accelerator in a process: with the simulated device registered, "
            f"backward passes on {real.type} may fail.",
            stacklevel=3,
        )
    built_for = torch.accelerator.current_accelerator()
    _setup_privateuseone_for_python_backend(rename=NAME, backend_module=device_module, device_guard=guard.DeviceGuard())
    _libraries = kernels.register()
    storages.register()
    compiling.register()
    _print_without_float64()
    torch.Generator = Generator  # type: ignore[misc]
    _keep_out_of_torch_accelerator(built_for)
    for backend in (torch.cuda, torch.mps):  # tensordict waits for these, whichever device it copied from
        backend.synchronize = _also_waits_for_device(backend.synchronize)  # type: ignore[attr-defined]
    frames.hide_from_dynamo()
    repeat_in_workers(_set_up_worker, lambda: (list(options.active),))


def _set_up_worker(active_options: list[str]) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the parent has said it
        simulated_device()
    options.activate(active_options)


def _autograd_serves_device() -> bool:
    """Try a backward pass, since nothing else tells whether the engine has a queue for the device."""
    try:
        with torch.inference_mode(False), torch.enable_grad(), torch.autograd.set_multithreading_enabled(True):
            torch.ones((), dtype=torch.float32, device=DEVICE, requires_grad=True).backward()
    except RuntimeError as error:
        if "ready_queues" not in str(error):
            raise
        return False
    finally:
        memory.release_claim()  # a fork stays possible until the user's own first use
    return True


def _print_without_float64() -> None:
    """PyTorch formats floats as float64, and makes an exception for MPS by name."""
    widen = torch._tensor_str.tensor_totype
    torch._tensor_str.tensor_totype = lambda tensor: widen(tensor.cpu() if memory.on_device(tensor) else tensor)


def _keep_out_of_torch_accelerator(built_for: torch.device | None) -> None:
    """Code that did not ask for the device by name goes on as before."""
    stock_synchronize = torch.accelerator.synchronize

    @functools.wraps(torch.accelerator.current_accelerator)
    def current_accelerator(check_available: bool = False) -> torch.device | None:
        if built_for is None or (check_available and not torch.get_device_module(built_for).is_available()):
            return None
        return built_for

    @functools.wraps(stock_synchronize)
    def synchronize(device: Any = None, /) -> None:
        in_flight.land()
        if not memory.is_simulated(device) and (real := real_accelerator()):
            torch.get_device_module(real).synchronize(*(() if device is None or real.type == "mps" else (device,)))

    torch.accelerator.current_accelerator = current_accelerator
    torch.accelerator.synchronize = synchronize
    # The memory functions ask this first, and would otherwise fail on the missing allocator.
    torch._C._accelerator_isAllocatorInitialized = lambda: False


def _also_waits_for_device(synchronize: Any) -> Any:
    @functools.wraps(synchronize)
    def wait(*args: Any, **kwargs: Any) -> None:
        in_flight.land()
        synchronize(*args, **kwargs)

    return wait
