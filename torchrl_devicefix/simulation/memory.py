"""The memory under arrays and tensors. Views are known by their base, so that it is read and saved once."""

from __future__ import annotations

import ctypes
import mmap
import sys
import zlib
from typing import Any

import numpy as np

from torchrl_devicefix.state import scalars


def root_of(array: np.ndarray) -> np.ndarray:
    """The array of which this one is a view, or itself."""
    below: Any = array.base
    while below is not None:
        if isinstance(below, np.ndarray):
            array, below = below, below.base
        elif isinstance(below, memoryview):
            below = below.obj
        else:  # as_strided puts an object of its own in between
            below = below.base if type(below).__name__ == "DummyArray" else None
    return array


def is_record(value: Any) -> bool:
    """A row of a structured array looks like a number, but is a view."""
    return isinstance(value, np.void) and isinstance(value.base, np.ndarray)


def view_of_record(record: Any) -> np.ndarray:
    root = root_of(record.base)
    offset = np.frombuffer(record, np.uint8).ctypes.data
    return np.ndarray((), record.dtype, bytes_of(root), offset - address_of(root))


def is_mapped(memory: Any) -> bool:
    base = getattr(memory, "base", None)
    return isinstance(base.obj if isinstance(base, memoryview) else base, mmap.mmap)


def is_dense(array: np.ndarray) -> bool:
    return array.flags.forc or array.flags.owndata


def has_storage(tensor: Any) -> bool:
    torch = sys.modules["torch"]
    if torch.nn.parameter.is_lazy(tensor) or type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return False
    unusual = tensor.is_nested or tensor.is_meta or tensor.is_quantized or tensor.is_conj() or tensor.is_neg()
    return tensor.layout is torch.strided and not unusual


def device_of(memory: Any) -> str:
    return "cpu" if isinstance(memory, np.ndarray) else str(memory.device)


def is_read_only_file(memory: Any) -> bool:
    return isinstance(getattr(memory, "base", None), mmap.mmap) and not memory.flags.writeable


def address_of(memory: Any) -> int:
    return memory.ctypes.data if isinstance(memory, np.ndarray) else memory.data_ptr()


def size_of(memory: Any) -> int:
    return memory.nbytes if isinstance(memory, np.ndarray) else memory.nbytes()


def bytes_of(memory: Any) -> np.ndarray:
    """A flat view of host memory, or a copy of a device's."""
    if isinstance(memory, np.ndarray):
        return np.asarray(memory).ravel("K").view(np.uint8)
    if not memory.nbytes():
        return np.zeros(0, np.uint8)
    if device_of(memory) != "cpu":
        return as_tensor(memory).cpu().numpy()
    return np.frombuffer(
        (ctypes.c_char * memory.nbytes()).from_address(memory.data_ptr()), np.uint8
    )  # not numpy(), which would forbid a resize


def checksum(memory: Any) -> int:
    if is_read_only_file(memory):  # it may be far larger than the machine's memory
        return zlib.crc32(bytes_of(memory)[: 1 << 16].data, memory.nbytes % (1 << 32))
    return zlib.crc32(bytes_of(memory).data)


def overwrite(memory: Any, data: bytes) -> None:
    if len(data) != size_of(memory):
        raise ValueError(f"it has {size_of(memory)} bytes here and {len(data)} there, so another shape or dtype")
    if device_of(memory) == "cpu":
        bytes_of(memory)[:] = np.frombuffer(data, np.uint8)
    elif data:
        as_tensor(memory).copy_(as_tensor(new_storage(data, "cpu")))


def new_storage(data: bytes, device: Any) -> Any:
    import torch

    overwrite((tensor := torch.empty(len(data), dtype=torch.uint8, device="cpu")).untyped_storage(), data)
    return tensor.to(device).untyped_storage()


def as_tensor(storage: Any, layout: tuple[Any, ...] | None = None, bytes_cut_off: int = 0) -> Any:
    """A tensor on a storage: its bytes, or what ``layout_of`` has described."""
    import torch

    dtype, offset, dimensions, *sizes = layout or ("uint8", 0, 1, storage.nbytes(), 1)
    shape, strides, dtype = sizes[:dimensions], sizes[dimensions:], scalars.dtype_named(dtype)
    offset -= bytes_cut_off // dtype.itemsize
    last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if all(shape) and (last + 1) * dtype.itemsize > storage.nbytes():
        raise ValueError("a tensor does not fit its storage")  # set_ would enlarge it
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, strides)


def layout_of(tensor: Any) -> tuple[Any, ...]:
    return (
        str(tensor.dtype).removeprefix("torch."),
        tensor.storage_offset(),
        tensor.ndim,
        *tensor.shape,
        *tensor.stride(),
    )


def owns_its_bytes(memory: Any) -> bool:
    if isinstance(memory, np.ndarray):
        return memory.flags.owndata or not memory.size
    return device_of(memory) != "cpu" or memory.resizable() or not memory.nbytes()
