"""Storage methods for the device, and sending its storages to other processes.

A backend written in Python has no allocator, and the methods that ask for one would crash the interpreter.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.multiprocessing.reductions import reduce_storage

from torchrl_devicefix.testing.simulator import NotSimulatedError, memory
from torchrl_devicefix.testing.simulator.memory import DEVICE, device_storage, host_storage

Storage = torch.UntypedStorage

_sharing_lock = threading.Lock()


def register() -> None:
    stock_new = Storage.__new__

    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if kwargs.get("device") is None or not (device := memory.device_named(torch.device(kwargs["device"]))):
            return stock_new(cls, *args, **kwargs)  # type: ignore[arg-type]
        memory.claim_for_this_process()
        return device_storage(stock_new(Storage, *args), device)

    Storage.__new__ = staticmethod(new)  # type: ignore[method-assign, assignment]
    _for_device_storages("new", lambda storage: Storage(device=storage.device))
    _for_device_storages("is_shared", lambda storage: True)  # as CUDA's are
    for name in ("_write_file", "_byteswap"):  # they read the device pointer, which goes stale when bytes move
        _for_device_storages(name, _on_host(name))
    _for_device_storages("resize_", memory.resize)
    for name in ("_share_fd_cpu_", "_share_filename_cpu_"):
        _for_device_storages(name, _refusal(name))
    ForkingPickler.register(Storage, _reduce)


def _for_device_storages(name: str, method: Callable[..., Any]) -> None:
    stock = getattr(Storage, name)

    def choose(storage: Storage, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        return (method if storage.device in memory.slots else stock)(storage, *args, **kwargs)

    setattr(Storage, name, choose)


def _on_host(name: str) -> Callable[..., Any]:
    return lambda storage, *args: getattr(host_storage(storage), name)(*args)


def _refusal(name: str) -> Callable[..., Any]:
    def refuse(*_: Any, **__: Any) -> None:
        raise NotSimulatedError(f"The simulated device does not support UntypedStorage.{name}().")

    return refuse


def _reduce(storage: Any) -> tuple[Any, ...]:
    """Share the bytes with the receiver, as CUDA's IPC does."""
    if storage.device not in memory.slots:
        return reduce_storage(storage)
    if storage.device != DEVICE and hasattr(storage, "_received"):
        raise RuntimeError(
            "Attempted to send CUDA tensor received from another process; this is not currently supported. "
            "Consider cloning before sending."
        )
    with _sharing_lock:
        host = host_storage(storage)
        if host.nbytes() and not host.is_shared():
            # The old bytes stay allocated, so that no other tensor gets this one's data_ptr().
            storage._reserved = host
            storage._host = host = Storage._new_shared(host.nbytes()).copy_(host)
            host._on_device = weakref.ref(storage)  # type: ignore[attr-defined]
    return _rebuild, (host, storage.device.type, storage.device.index)


def _rebuild(host: Any, device_type: str, index: int) -> Storage:
    """Tensors that share a storage in the sender share one here."""
    from torchrl_devicefix.testing.simulator.registration import simulated_device

    simulated_device()
    if (device := torch.device(device_type, index)) != DEVICE:
        torch.cuda.get_device_properties(device)  # it starts CUDA, and checks that this process has the device
    with _sharing_lock:
        storage = host._on_device() if hasattr(host, "_on_device") else None
        if storage is None:
            storage = device_storage(host, device)
            storage._received = True  # type: ignore[attr-defined]
            host._on_device = weakref.ref(storage)
    return storage
