"""What needs a real GPU raises, and says so."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from torchrl_devicefix.testing.simulator import NotSimulatedError

#: By module of ``torch.cuda``.
CALLS = {
    "": """
        ExternalStream GreenContext get_stream_from_external current_blas_handle utilization memory_usage temperature
        power_draw clock_rate device_memory_used MemPool use_mem_pool CUDAPluggableAllocator change_current_allocator
        caching_allocator_alloc memory_snapshot list_gpu_processes host_memory_stats _compile_kernel
    """,
    "memory": "_record_memory_history _snapshot _dump_snapshot",
    "nccl": "all_reduce reduce broadcast all_gather reduce_scatter init_rank unique_id",
    "jiterator": "_create_jit_fn _create_multi_output_jit_fn",
    "profiler": "start stop",
}


def register() -> None:
    for module_name, names in CALLS.items():
        path = f"torch.cuda.{module_name}".rstrip(".")
        members = vars(importlib.import_module(path))
        for name in names.split():
            refuse, is_class = _refusal(f"{path}.{name}"), isinstance(members.get(name), type)
            if name in members and not is_class:  # Dynamo looks for what a context manager wraps
                functools.update_wrapper(refuse, members[name])
            members[name] = type(name, (), {"__new__": refuse}) if is_class else refuse  # isinstance() needs a class
    torch.cuda.nccl.is_available = lambda tensors: False  # DataParallel then does without it
    torch.Tensor.__cuda_array_interface__ = property(_share_address)  # type: ignore[assignment, method-assign]
    if importlib.util.find_spec("triton"):
        importlib.import_module("triton.runtime.jit").KernelInterface.__getitem__ = _refusal("A Triton kernel")


def _refusal(what: str) -> Callable[..., NoReturn]:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        __tracebackhide__ = True
        raise NotSimulatedError(f"{what} cannot be simulated: it needs a real GPU.")

    return refuse


def _share_address(tensor: torch.Tensor) -> NoReturn:
    # An AttributeError, since torch.as_tensor asks every object for this.
    raise AttributeError("__cuda_array_interface__ cannot be simulated: it needs a real GPU.")
