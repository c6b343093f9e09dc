"""Components of a checkpoint that cannot be saved early, or loaded on another device."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl import checkpoint, data

from torchrl_devicefix.placement.host_state import random_streams, set_random_streams, without_devices
from torchrl_devicefix.placement.packed_record import KEY
from torchrl_devicefix.swap import Upstream, fix

FIX = "trainers.components"
_KNOWN = ("cuda", "xpu", "mps")
_VERSION = 1


class GlobalRNGState(checkpoint.GlobalRNGState):
    """A ``GlobalRNGState`` that covers any accelerator, and loads on a machine without it."""

    @fix(FIX)
    def state_dict(self, upstream: Upstream) -> dict[str, Any]:
        state = upstream()
        if devices := _other_accelerators():
            state[KEY] = {"version": _VERSION, "streams": random_streams(devices)}
        return state

    @fix(FIX)
    def load_state_dict(self, upstream: Upstream, state_dict: Mapping[str, Any]) -> None:
        state = dict(state_dict)
        for name in _KNOWN:
            backend, key = getattr(torch, name), f"torch_{name}"
            if not backend.is_available():
                state.pop(key, None)
            elif isinstance(state.get(key), list):
                state[key] = state[key][: backend.device_count()]
        if state.get(KEY, {}).get("version") == _VERSION:
            set_random_streams(state[KEY]["streams"], _other_accelerators())
        upstream(state)


def _other_accelerators() -> list[torch.device]:
    """The devices of an out-of-tree backend, if it is in use. Asking one that is not would start it."""
    name = torch._C._get_privateuse1_backend_name()
    backend: Any = getattr(torch, name, None)
    if backend is None or not getattr(backend, "is_initialized", backend.is_available)():
        return []
    return [torch.device(name, index) for index in range(backend.device_count())]


class EmptyStorageCheckpointer(data.TensorStorageCheckpointer):
    @fix(FIX)
    def dumps(self, upstream: Upstream, storage: Any, path: str | Path) -> None:
        # The algorithm trainers fill their buffer only after the random frames.
        if storage.initialized:
            return upstream(storage, path)
        Path(path).mkdir(exist_ok=True)
        return self._write_metadata(Path(path), {}, is_pytree=False, length=0)


class StorageOnItsDevice(data.TensorStorage):
    _storage: Any

    @fix(FIX)
    def load_state_dict(self, upstream: Upstream, state_dict: dict[str, Any]) -> None:
        if self._storage is None and not state_dict["initialized"]:
            return  # upstream would leave an empty tensordict, which the first write cannot fill
        if self._storage is not None or self.device in (None, "auto"):
            upstream(state_dict)
            return
        # Upstream builds the storage on the device that the state names, which this machine may lack.
        upstream({**state_dict, "_storage": without_devices(state_dict["_storage"])})
        if isinstance(self._storage, torch.Tensor | TensorDictBase):
            self._storage = self._storage.to(self.device)
