"""The native calls under ``torch.cuda`` and ``torch.accelerator``: devices, start-up, memory and DataParallel.

PyTorch's own Python code stays on top of them, so CUDA starts lazily and queues seeds just as it does on a GPU.
"""

from __future__ import annotations

import itertools
import os
import threading
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.utils.flop_counter  # once CUDA has a version, its import would ask for Triton

from torchrl_devicefix.testing.simulator import memory, usage, waits
from torchrl_devicefix.testing.simulator.cuda import stand_ins
from torchrl_devicefix.testing.simulator.generator import CountingGenerator

_CUDA_VERSION = "12.8"


class _Thread(threading.local):
    device = 0


_thread = _Thread()
#: What CUDA_VISIBLE_DEVICES was when the posing began. That value speaks of the machine's real devices.
visible_at_start: str | None = None
_gpus_at_start: list[int] | None = None
_driver_process: int | None = None


def installed_count() -> int:
    return len(memory.slots) - 1


def device_count() -> int:
    return len(_visible_gpus())


def physical_index(index: int) -> int:
    """Which of the machine's GPUs this process calls ``cuda:index``."""
    return _visible_gpus()[index]


def _visible_gpus() -> list[int]:
    if _gpus_at_start is not None:
        return _gpus_at_start
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible in (None, visible_at_start):
        return list(range(installed_count()))
    words = (word.strip() for word in visible.split(","))
    return list(map(int, itertools.takewhile(lambda word: word.isdigit() and int(word) < installed_count(), words)))


def current_device() -> int:
    return _thread.device


def checked(index: int) -> int:
    if not 0 <= index < device_count():
        raise torch.AcceleratorError(
            f"CUDA error: invalid device ordinal\nThere is no cuda:{index}: the simulator poses as {device_count()} "
            "GPU(s). Ask for more with `run --sim --gpus N` or simulated_device(as_cuda=True, gpus=N)."
        )
    return index


def register() -> None:
    native: dict[str, Any] = {
        "_cuda_init": _start,
        "_cuda_getDeviceCount": _ask_driver_for_count,
        "_cuda_getDevice": current_device,
        "_cuda_setDevice": _exchange_device,
        "_cuda_synchronize": lambda: waits.wait(reported=False),
        "_cuda_set_sync_debug_mode": waits.set_debug_mode,
        "_cuda_get_sync_debug_mode": waits.debug_mode,
        "_cuda_memoryStats": usage.statistics,
        "_cuda_resetPeakMemoryStats": usage.reset_peaks,
        "_cuda_resetAccumulatedMemoryStats": usage.reset_totals,
        "_cuda_setMemoryFraction": lambda fraction, index: usage.fractions.update({index: fraction}),
        "_cuda_getMemoryFraction": lambda index: usage.fractions.get(index, 1.0),
        "_cuda_CUDAAllocator_AllocatorState": type("AllocatorState", (), {}),  # Inductor imports it
        "_cuda_getAllocatorBackend": lambda: "native",
        "_cuda_getArchFlags": lambda: None,
        "_cuda_canDeviceAccessPeer": lambda device, peer: device != peer,
        "_scatter": _scatter,
        "_gather": lambda tensors, dim, index: torch.cat(
            [part.to("cpu" if index < 0 else index) for part in tensors], dim
        ),
        "_broadcast": lambda tensor, devices: [tensor.to(index) for index in devices],
        "_broadcast_coalesced": lambda tensors, devices, _: [[one.detach().to(i) for one in tensors] for i in devices],
        "_get_accelerator": lambda check=False: torch.device("cuda"),
        "_accelerator_getAccelerator": lambda: torch.device("cuda"),
        "_accelerator_getDeviceIndex": torch.cuda.current_device,
        "_accelerator_setDeviceIndex": _exchange_device,
        "_accelerator_exchangeDevice": _exchange_device,
        "_accelerator_maybeExchangeDevice": _exchange_device,
        "_accelerator_isAllocatorInitialized": torch.cuda.is_initialized,
        "_accelerator_getDeviceStats": usage.statistics,
        "_accelerator_resetPeakStats": usage.reset_peaks,
        "_accelerator_resetAccumulatedStats": usage.reset_totals,
        "_accelerator_getMemoryInfo": _free_and_total,
    }
    # Nothing is cached or timed, so these have nothing to do.
    idle = "_cuda_emptyCache _cuda_ipc_collect _set_cached_tensors_enabled _cuda_sleep _host_emptyCache"
    idle += " _accelerator_emptyCache _accelerator_emptyHostCache"
    vars(torch._C).update(native, **dict.fromkeys(idle.split(), _do_nothing))
    vars(torch.cuda).update(
        _cudart=types.SimpleNamespace(cudaMemGetInfo=_free_and_total),
        _device_count_nvml=device_count,
        _exchange_device=_exchange_device,
        _maybe_exchange_device=lambda index: _exchange_device(index),  # Dynamo needs two functions
        _get_device_properties=_properties,
        _is_in_bad_fork=lambda: _driver_process not in (None, os.getpid()),
    )
    marks = ("rangePushA", "rangePop", "rangeStartA", "rangeEnd", "markA")
    torch.cuda.nvtx._nvtx = types.SimpleNamespace(**dict.fromkeys(marks, _do_nothing))  # type: ignore[assignment]
    torch.version.cuda = torch.version.cuda or _CUDA_VERSION
    torch.backends.cuda.is_built = lambda: True
    torch.accelerator.current_accelerator = _current_accelerator
    torch.accelerator.synchronize = _synchronize
    torch.get_device_module.cache_clear()
    stand_ins.wrap_method(torch.autograd.profiler.profile, "__init__", _profile_the_host)


def _profile_the_host(stock: Callable[..., None], profile: Any, /, *args: Any, **kwargs: Any) -> None:
    """That is where the device's kernels run."""
    __tracebackhide__ = True
    if kwargs.pop("use_cuda", False) or kwargs.get("use_device") == "cuda":
        kwargs |= {"use_device": None, "use_cpu": True}
    stock(profile, *args, **kwargs)


def _do_nothing(*_: Any) -> None:
    return None


def _ask_driver_for_count() -> int:
    """As on a GPU, even ``torch.cuda.is_available()`` rules out CUDA in a child that is forked later."""
    global _driver_process
    _driver_process = _driver_process or os.getpid()
    return device_count()


def _start() -> None:
    global _gpus_at_start
    if not (count := _ask_driver_for_count()):
        raise RuntimeError("No CUDA GPUs are available")
    _gpus_at_start = _visible_gpus()
    torch.cuda.default_generators = tuple(CountingGenerator(torch.device("cuda", index)) for index in range(count))  # type: ignore[assignment]


def _exchange_device(index: int) -> int:
    if index < 0:
        return -1
    torch.cuda._lazy_init()
    before, _thread.device = _thread.device, checked(index)
    return before


def _scatter(tensor: torch.Tensor, devices: list[int], sizes: Any, dim: int, _streams: Any) -> list[torch.Tensor]:
    parts = tensor.chunk(len(devices), dim) if sizes is None else tensor.split(sizes, dim)
    return [part.to(index) for part, index in zip(parts, devices, strict=False)]


def _free_and_total(index: int) -> tuple[int, int]:
    return usage.capacity - usage.bytes_in_use(checked(index)), usage.capacity


class _Properties(types.SimpleNamespace):
    """Apart from the name and the memory, they follow an A100."""


def _properties(index: int) -> _Properties:
    return _Properties(
        name="Simulated GPU",
        gcnArchName="Simulated GPU",
        uuid=f"simulated-{physical_index(index)}",
        pci_bus_id=physical_index(index),
        pci_device_id=0,
        pci_domain_id=0,
        major=8,
        minor=0,
        total_memory=usage.capacity,
        multi_processor_count=108,
        L2_cache_size=40 * 2**20,
        clock_rate=1_410_000,
        memory_clock_rate=1_215_000,
        memory_bus_width=5120,
        regs_per_multiprocessor=65536,
        shared_memory_per_block=48 * 2**10,
        shared_memory_per_block_optin=163 * 2**10,
        shared_memory_per_multiprocessor=164 * 2**10,
        max_threads_per_block=1024,
        max_threads_per_multi_processor=2048,
        warp_size=32,
        is_integrated=0,
        is_multi_gpu_board=0,
    )


def _current_accelerator(check_available: bool = False) -> torch.device | None:
    return None if check_available and not torch.cuda.is_available() else torch.device("cuda")


def _synchronize(device: Any = None, /) -> None:
    (torch.get_device_module(device) if memory.is_simulated(device) else torch.cuda).synchronize(device)
