"""Device memory, which is host memory under another label.

A device storage owns nothing: it keeps the host storage that holds its bytes as an attribute, which PyTorch
preserves for as long as the storage lives. Kernels reach the bytes through that attribute and never through
the device pointer, so the host storage may grow, or move to shared memory, without leaving a pointer dangling.

PyTorch knows ``sim`` as index 0 of its PrivateUse1 slot, and the devices that pose as GPUs as the indices after it.
"""

from __future__ import annotations

import ctypes
import functools
import os
import threading
from typing import Any

import torch

from torchrl_devicefix.devices.backends import CPU
from torchrl_devicefix.testing.simulator import NotSimulatedError, layouts, usage

NAME = "sim"
#: PyTorch's own name for the slot, which is valid before the slot is renamed too.
DEVICE = torch.device("privateuseone", 0)
#: Redispatching here runs the CPU's kernel on a device tensor, which is safe if it touches only metadata.
CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
#: PyTorch's name for each simulated device, by the name that its tensors give, and the reverse.
slots = {DEVICE: DEVICE}
names = {DEVICE: DEVICE}

_view = torch.ops.aten.view.default.redispatch
_set_storage = torch.ops.aten.set_.source_Storage_storage_offset.redispatch
_first_user: int | None = None


class _Thread(threading.local):
    #: What the slot means without an index. A sparse tensor's constructor asks for its first parts so.
    unindexed = DEVICE


_thread = _Thread()


def on_device(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.device in slots


def device_named(device: Any) -> torch.device | None:
    """The simulated device that a kernel's ``device`` argument stands for."""
    if device is None or device in slots:
        return device
    return names.get(device) or (_thread.unindexed if is_simulated(device) else None)


def is_simulated(device: Any) -> bool:
    """Whether ``device`` names ``sim``. Raises for an index that does not exist."""
    __tracebackhide__ = True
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


def device_storage(host: torch.UntypedStorage, device: torch.device) -> torch.UntypedStorage:
    allocation = None if device == DEVICE else usage.Allocation(device.index, host.nbytes())
    storage: Any = torch._C._construct_storage_from_data_pointer(host.data_ptr(), slots[device], host.nbytes())
    storage._host, storage._allocation = host, allocation
    return storage


def host_storage(storage: Any) -> torch.UntypedStorage:
    if (host := getattr(storage, "_host", None)) is not None:
        return host
    if hasattr(storage, "_withdrawn"):
        raise RuntimeError(storage._withdrawn[0])
    # ATen made it from a raw pointer, as torch.load does for the legacy format.
    return torch._C._construct_storage_from_data_pointer(storage.data_ptr(), CPU, storage.nbytes())  # type: ignore[return-value]


def withdraw(storage: Any, message: str) -> None:
    """Free a storage under its tensors. Using one of them raises from now on."""
    if hasattr(storage, "_host"):
        storage._withdrawn, storage._allocation = (message, vars(storage).pop("_host")), None


def resize(storage: Any, size: int) -> Any:
    """In place, so that every tensor over the storage sees it. FSDP frees and refills its parameters so."""
    old = host_storage(storage)
    host, kept = torch.UntypedStorage(size, device=CPU), min(size, old.nbytes())
    host[:kept].copy_(old[:kept])
    resized: Any = device_storage(host, storage.device)
    storage._swap_data_ptr_(resized)
    storage._host, storage._allocation = host, resized._allocation
    return storage


def alias(tensor: torch.Tensor, storage: torch.UntypedStorage) -> torch.Tensor:
    """A host tensor that is laid out over ``storage`` as ``tensor`` is over its own."""
    view = torch.empty(0, dtype=tensor.dtype, device=CPU)
    _set_storage(CPU_KERNEL, view, storage, tensor.storage_offset(), tensor.size(), tensor.stride())
    return _with_lazy_bits_of(tensor, view)


def to_host(tensor: torch.Tensor) -> torch.Tensor:
    """The same bytes as a CPU tensor."""
    if not layouts.is_dense(tensor):
        return layouts.rebuilt(tensor, to_host, CPU)
    return alias(tensor, host_storage(tensor.untyped_storage()))


def to_device(host: torch.Tensor, device: torch.device) -> torch.Tensor:
    """The same bytes as a device tensor."""
    if host.is_quantized or host.is_mkldnn:
        raise NotSimulatedError("The simulated device has no quantized or MKL-DNN tensors.")
    if not layouts.is_dense(host):
        before, _thread.unindexed = _thread.unindexed, device
        try:
            return layouts.rebuilt(host, lambda part: to_device(part, device), slots[device])
        finally:
            _thread.unindexed = before
    if host._is_zerotensor():  # it has no bytes
        host = torch.zeros(host.shape, dtype=host.dtype, device=CPU)
    return _tensor_over(device_storage(host.untyped_storage(), device), device, host)


def same_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Another device tensor, which stays on these bytes whatever becomes of the first."""
    return _tensor_over(tensor.untyped_storage(), tensor.device, tensor)


def _tensor_over(storage: torch.UntypedStorage, device: torch.device, like: torch.Tensor) -> torch.Tensor:
    if device == DEVICE:
        tensor = torch._C._acc.create_empty_tensor((0,), like.dtype)
    else:
        tensor = _view(CPU_KERNEL, _blank(device, like.dtype, torch.is_inference_mode_enabled()), (0,))
    lay_out(tensor, storage, like)
    return _with_lazy_bits_of(like, tensor)


@functools.cache
def _blank(device: torch.device, dtype: torch.dtype, _is_inference: bool) -> torch.Tensor:
    """An empty tensor on a later index of the slot. From Python, only a DLPack capsule can name such an index."""
    capsule = torch._C._to_dlpack(torch.empty(16, dtype=torch.uint8, device=CPU))
    pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    dl_tensor = pointer_of(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    dl_device = (ctypes.c_int32 * 2).from_address(dl_tensor + ctypes.sizeof(ctypes.c_void_p))
    dl_device[:] = [torch.utils.dlpack.DLDeviceType.kDLExtDev, slots[device].index]
    typed = torch.ops.aten.view.dtype.redispatch(CPU_KERNEL, torch._C._from_dlpack(capsule), dtype)
    return torch.ops.aten.as_strided.default.redispatch(CPU_KERNEL, typed, (0,), (1,))


def follow(tensor: torch.Tensor, host: torch.Tensor) -> None:
    """Repeat on a device tensor what a kernel did to the shape or the storage of its host alias."""
    if not layouts.is_dense(tensor):
        if not tensor.is_nested:
            layouts.overwrite(tensor, to_device(host.clone(), tensor.device))
        return
    storage, moved = tensor.untyped_storage(), host.untyped_storage()
    if getattr(storage, "_host", moved) is not moved or storage.nbytes() != moved.nbytes():
        lay_out(tensor, device_storage(moved, tensor.device), host)
    elif (tensor.size(), tensor.stride()) != (host.size(), host.stride()):
        lay_out(tensor, storage, host)


def lay_out(tensor: torch.Tensor, storage: torch.UntypedStorage, like: torch.Tensor) -> None:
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
    if host.layout != torch.strided:
        return False
    storage = host.untyped_storage()
    return hasattr(storage, "_pinned") and not storage.is_shared()  # sharing moves the bytes
