"""Device memory, which is host memory under another label.

A device storage owns nothing: it keeps the host storage that holds its bytes as an attribute, which PyTorch
preserves for as long as the storage lives. Kernels reach the bytes through that attribute and never through
the device pointer, so the host storage may grow, or move to shared memory, without leaving a pointer dangling.
"""

from __future__ import annotations

import os
from typing import Any

import torch

from torchrl_devicefix.devices.backends import CPU

NAME = "sim"
#: PyTorch's own name for the slot, which is valid before the slot is renamed too.
DEVICE = torch.device("privateuseone", 0)
#: Redispatching here runs the CPU's kernel on a device tensor, which is safe if it touches only metadata.
CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)

_set_storage = torch.ops.aten.set_.source_Storage_storage_offset.redispatch
_first_user: int | None = None


def on_device(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.device == DEVICE


def is_simulated(device: Any) -> bool:
    """Whether ``device`` names the simulated device. Raises for an index that does not exist."""
    if not isinstance(device, str | torch.device) or (device := torch.device(device)).type != NAME:
        return False
    if device.index:
        raise RuntimeError(f"Invalid device ordinal {device}: there is one simulated device, {DEVICE}.")
    return True


def claim_for_this_process() -> None:
    """Refuse a forked child once the parent has used the device, as CUDA does: its writes would be private."""
    global _first_user
    if _first_user is None:
        _first_user = os.getpid()
    elif _first_user != os.getpid():
        raise RuntimeError(
            "Cannot re-initialize the simulated device in a forked subprocess. As with CUDA, "
            "use the 'spawn' start method."
        )


def is_claimed() -> bool:
    return _first_user is not None


def release_claim() -> None:
    global _first_user
    _first_user = None


def device_storage(host: torch.UntypedStorage) -> torch.UntypedStorage:
    storage: Any = torch._C._construct_storage_from_data_pointer(host.data_ptr(), DEVICE, host.nbytes())
    storage._host = host
    return storage


def host_storage(storage: Any) -> torch.UntypedStorage:
    try:
        return storage._host
    except AttributeError:  # ATen made it from a raw pointer, as torch.load does for the legacy format
        return torch._C._construct_storage_from_data_pointer(storage.data_ptr(), CPU, storage.nbytes())  # type: ignore[return-value]


def alias(tensor: torch.Tensor, storage: torch.UntypedStorage) -> torch.Tensor:
    """A host tensor that is laid out over ``storage`` as ``tensor`` is over its own."""
    view = torch.empty(0, dtype=tensor.dtype, device=CPU)
    _set_storage(CPU_KERNEL, view, storage, tensor.storage_offset(), tensor.size(), tensor.stride())
    return _with_lazy_bits_of(tensor, view)


def to_host(tensor: torch.Tensor) -> torch.Tensor:
    """The same bytes as a CPU tensor."""
    return alias(tensor, host_storage(tensor.untyped_storage()))


def to_device(host: torch.Tensor) -> torch.Tensor:
    """The same bytes as a device tensor."""
    if host.layout != torch.strided or host.is_nested or host.is_quantized:
        raise NotImplementedError("The simulated device has no sparse, nested or quantized tensors.")
    if host._is_zerotensor():  # it has no bytes
        host = torch.zeros(host.shape, dtype=host.dtype, device=CPU)
    tensor = torch._C._acc.create_empty_tensor((0,), host.dtype)
    _lay_out(tensor, device_storage(host.untyped_storage()), host)
    return _with_lazy_bits_of(host, tensor)


def follow(tensor: torch.Tensor, host: torch.Tensor) -> None:
    """Repeat on a device tensor what a kernel did to the shape or the storage of its host alias."""
    storage, moved = tensor.untyped_storage(), host.untyped_storage()
    if getattr(storage, "_host", moved) is not moved or storage.nbytes() != moved.nbytes():
        _lay_out(tensor, device_storage(moved), host)
    elif (tensor.size(), tensor.stride()) != (host.size(), host.stride()):
        _lay_out(tensor, storage, host)


def _lay_out(tensor: torch.Tensor, storage: torch.UntypedStorage, like: torch.Tensor) -> None:
    _set_storage(CPU_KERNEL, tensor, storage, like.storage_offset(), like.size(), like.stride())


def _with_lazy_bits_of(source: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    if source.is_conj():
        torch._C._set_conj(tensor, True)
    if source.is_neg():
        torch._C._set_neg(tensor, True)
    return tensor


def pin(host: torch.Tensor) -> torch.Tensor:
    host.untyped_storage()._pinned = True  # type: ignore[attr-defined]
    return host


def is_pinned(host: torch.Tensor, device: torch.device | None = None) -> bool:
    return hasattr(host.untyped_storage(), "_pinned")
