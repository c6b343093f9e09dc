"""Process groups for the posed GPUs. An NCCL backend is a gloo backend that is registered for CUDA alone."""

from __future__ import annotations

import datetime
import types
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

_VERSION = 2 << 32 | 27 << 16
_TIMEOUT = datetime.timedelta(minutes=10)
_posed: weakref.WeakSet[Any] = weakref.WeakSet()


def register() -> None:
    for module in (dist, c10d):
        vars(module).update(ProcessGroupNCCL=ProcessGroupNCCL)
    vars(torch._C).update(_nccl_version=lambda: _VERSION, _nccl_version_suffix=lambda: b"")
    # Splitting only saves NCCL time, and needs calls that gloo lacks.
    vars(c10d).update(_NCCL_AVAILABLE=True, default_pg_nccl_timeout=_TIMEOUT, _get_split_source=lambda group: None)


class _MakesGloo(type):
    def __call__(cls, store: Any, rank: int, size: int, options: Any = None) -> Any:
        timeout = getattr(options, "_timeout", _TIMEOUT)
        backend: Any = dist.ProcessGroupGloo(store, rank, size, timeout=timeout)
        backend.options.global_ranks_in_group = getattr(options, "global_ranks_in_group", [])
        backend.options.group_name = getattr(options, "group_name", "")
        _posed.add(backend)
        return backend

    def __instancecheck__(cls, instance: object) -> bool:
        """True only while the group is being built, so that PyTorch asks gloo for none of NCCL's own methods."""
        return isinstance(instance, dist.ProcessGroupGloo) and instance in _posed


class ProcessGroupNCCL(metaclass=_MakesGloo):
    class Options:
        """They tune NCCL's speed, and are only kept."""

        def __init__(self, is_high_priority_stream: bool = False) -> None:
            self.is_high_priority_stream = is_high_priority_stream
            self.config = types.SimpleNamespace()
            self._timeout = _TIMEOUT
