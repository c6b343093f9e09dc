"""Moving the data of one step between the policy, the env and the storage with as few copies as can be."""

from __future__ import annotations

from collections import defaultdict

import torch
from tensordict import TensorDict, TensorDictBase

from torchrl_devicefix.devices.packing import send_packed


class StepMover:
    """Copies each tensor of one step to a device at most once, and the small ones together.

    It keeps the sources alive, those of copies that nobody has waited for too.
    """

    def __init__(self) -> None:
        self._copies: dict[tuple[int, torch.device], torch.Tensor] = {}
        self._versions: dict[tuple[int, torch.device], tuple[int, int]] = {}
        self._sources: list[torch.Tensor] = []

    def move(self, data: TensorDictBase, device: torch.device, wait: bool = True) -> TensorDictBase:
        """``data.to(device)``. Turn ``wait`` off only for an upload that a download will follow."""
        if data.device == device:
            return data
        by_source: defaultdict[torch.device, list[torch.Tensor]] = defaultdict(list)
        if not self._find_strays(data, device, by_source):
            return data.to(device, non_blocking=False)
        for source, tensors in by_source.items():
            self._copy(tensors, device, non_blocking=not wait and source.type == "cpu")
        return self._rebuild(data, device)

    def _find_strays(
        self, data: TensorDictBase, device: torch.device, by_source: defaultdict[torch.device, list[torch.Tensor]]
    ) -> bool:
        """Collect what has to be copied. Returns false if ``data`` holds anything but plain tensors and tensordicts."""
        if type(data) is not TensorDict:
            return False
        for value in data._tensordict.values():
            if type(value) is not torch.Tensor:
                if not self._find_strays(value, device, by_source):
                    return False
            elif value.device != device and not self._has_copy(value, device):
                by_source[value.device].append(value)
        return True

    def _copy(self, tensors: list[torch.Tensor], device: torch.device, non_blocking: bool) -> None:
        def send(tensor: torch.Tensor) -> torch.Tensor:
            self._sources.append(tensor)
            return tensor.to(device, non_blocking=non_blocking)

        self._sources += tensors
        moved = send_packed(tensors, send)
        for index, tensor in enumerate(tensors):
            copy = self._copies[id(tensor), device] = moved[index] if index in moved else send(tensor)
            if not (tensor.is_inference() or copy.is_inference()):  # those do not count their writes
                self._versions[id(tensor), device] = (tensor._version, copy._version)

    def _has_copy(self, tensor: torch.Tensor, device: torch.device) -> bool:
        """Whether there is one that is still equal. A policy may edit its input in place."""
        key = id(tensor), device
        return key in self._versions and self._versions[key] == (tensor._version, self._copies[key]._version)

    def _rebuild(self, data: TensorDictBase, device: torch.device) -> TensorDictBase:
        entries = {
            key: self._copies.get((id(value), device), value)
            if type(value) is torch.Tensor
            else self._rebuild(value, device)
            for key, value in data._tensordict.items()
        }
        return TensorDict._new_unsafe(entries, data.batch_size, device, data._maybe_names(), nested=False)
