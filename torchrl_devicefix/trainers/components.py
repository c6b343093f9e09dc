"""Components of a checkpoint that cannot be saved early, or loaded on another device."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl import checkpoint, data

from torchrl_devicefix.devices.backends import IN_TREE, devices_in_use, out_of_tree_name
from torchrl_devicefix.state import envelope
from torchrl_devicefix.state.envelope import KEY
from torchrl_devicefix.state.host_copies import without_devices
from torchrl_devicefix.state.streams import note_restore, read_streams, set_streams
from torchrl_devicefix.swap import Fix, Upstream, fix

FIX = Fix(
    "trainers.components",
    "An empty replay buffer cannot be saved, and buffers and random streams do not load on another device.",
    remedy="They save at any time and load on any device.",
)


class GlobalRNGState(checkpoint.GlobalRNGState):
    """A ``GlobalRNGState`` that covers any accelerator, and loads on a machine without it."""

    @fix(FIX)
    def state_dict(self, upstream: Upstream) -> dict[str, Any]:
        state = upstream()
        if devices := devices_in_use(out_of_tree_name()):
            state[KEY] = envelope.stamp(streams=read_streams(devices))
        return state

    @fix(FIX)
    def load_state_dict(self, upstream: Upstream, state_dict: Mapping[str, Any]) -> None:
        state = dict(state_dict)
        for name in IN_TREE:
            backend, key = getattr(torch, name), f"torch_{name}"
            if not backend.is_available():
                state.pop(key, None)
            elif isinstance(state.get(key), list):
                state[key] = state[key][: backend.device_count()]
        if others := envelope.note(state, KEY):
            set_streams(others["streams"], devices_in_use(out_of_tree_name()))
        upstream(state)
        note_restore()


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
