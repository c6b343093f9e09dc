"""What a tensor or a storage on a posed GPU says about itself, and the methods that only CUDA has."""

from __future__ import annotations

import re
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.multiprocessing import reductions

from torchrl_devicefix.devices.backends import CPU
from torchrl_devicefix.testing.simulator import layouts, memory
from torchrl_devicefix.testing.simulator.cuda import arguments, stand_ins

_TYPE_NAMES = {
    "Bool": torch.bool,
    "Byte": torch.uint8,
    "Char": torch.int8,
    "Short": torch.int16,
    "Int": torch.int32,
    "Long": torch.int64,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Float": torch.float32,
    "Double": torch.float64,
}
_is_default_type = False


def register() -> None:
    for cls, base in ((torch.Tensor, torch._C.TensorBase), (torch.UntypedStorage, torch._C.StorageBase)):
        cls.device = _posed_device(vars(base)["device"].__get__)  # type: ignore[assignment]
    torch.Tensor.is_cuda = property(lambda tensor: tensor.device.type == "cuda")  # type: ignore[assignment]
    methods = {
        "cuda": _cuda,
        "get_device": lambda stock, tensor: tensor.device.index if tensor.is_cuda else stock(tensor),
        "type": _type,
        "numpy": _in_cudas_words,
        "pin_memory": _pin_memory,
        "__setitem__": _setitem,
    }
    for name, method in methods.items():
        stand_ins.wrap_method(torch.Tensor, name, method)  # type: ignore[arg-type]
    stand_ins.wrap_function(torch, "get_device", lambda stock, tensor: tensor.get_device())
    stand_ins.wrap_function(torch.autograd, "_engine_run_backward", _in_cudas_words)
    for name, dtype in _TYPE_NAMES.items():
        setattr(torch.cuda, f"{name}Tensor", _TensorType(f"{name}Tensor", (), {"dtype": dtype, "is_cuda": True}))
    stand_ins.wrap_function(torch, "set_default_tensor_type", _set_default_type)
    stand_ins.wrap_function(reductions, "reduce_tensor", _reduce)
    for kind in (torch.Tensor, torch.nn.Parameter):
        ForkingPickler.register(kind, reductions.reduce_tensor)


def reword(error: BaseException) -> None:
    """Put CUDA's names into an error from PyTorch's native code, which knows the posed GPUs by their slots."""

    def posed(match: re.Match[str]) -> str:
        return str(memory.names.get(slot := torch.device(match[0]), slot))

    pattern = rf"\b{memory.NAME}:[1-9]\d?\b"
    error.args = tuple(re.sub(pattern, posed, part) if isinstance(part, str) else part for part in error.args)


def _posed_device(native: Callable[[Any], torch.device]) -> property:
    posed = memory.names.get
    return property(lambda holder: posed(device := native(holder), device))


def _in_cudas_words(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    try:
        return stock(*args, **kwargs)
    except (RuntimeError, TypeError) as error:
        reword(error)
        raise


def _cuda(_: Any, tensor: torch.Tensor, device: Any = None, non_blocking: bool = False, **kwargs: Any) -> torch.Tensor:
    __tracebackhide__ = True
    if (gpu := arguments.gpu("cuda" if device is None else device)) is None:
        raise RuntimeError("Invalid device, must be cuda device")
    return tensor.to(gpu, non_blocking=non_blocking, **kwargs)


def _pin_memory(stock: Callable[..., Any], tensor: torch.Tensor, device: Any = None) -> torch.Tensor:
    if tensor.is_cuda:
        raise RuntimeError(f"cannot pin '{tensor.type()}' only dense CPU tensors can be pinned")
    torch.cuda._lazy_init()
    return stock(tensor)


def _setitem(stock: Callable[..., Any], tensor: torch.Tensor, index: Any, value: Any) -> None:
    """CUDA alone wraps a number in a host tensor, so that assigning it to one element waits."""
    __tracebackhide__ = True
    if isinstance(value, bool | int | float) and tensor.is_cuda:
        value = torch.scalar_tensor(value, dtype=tensor.dtype, device=CPU)
    stock(tensor, index, value)


def _type(stock: Callable[..., Any], tensor: torch.Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    if dtype is None:
        return stock(tensor).replace(f".{memory.NAME}.", ".cuda.") if tensor.is_cuda else stock(tensor)
    if isinstance(dtype, str) and dtype.startswith("torch.cuda."):
        dtype = getattr(torch.cuda, dtype.removeprefix("torch.cuda."))
    if isinstance(dtype, _TensorType):
        return tensor.to(tensor.device if tensor.is_cuda else "cuda", dtype.dtype, *args, **kwargs)
    return stock(tensor, dtype, *args, **kwargs)


class _TensorType(type):
    """``torch.cuda.FloatTensor`` and the like."""

    dtype: torch.dtype

    def __call__(cls, *args: Any, device: Any = "cuda") -> torch.Tensor:
        __tracebackhide__ = True
        return torch.empty(0, dtype=cls.dtype, device=device).new(*args)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, torch.Tensor) and instance.is_cuda and instance.dtype == cls.dtype


def _set_default_type(stock: Callable[..., None], kind: Any) -> None:
    __tracebackhide__ = True
    global _is_default_type
    if isinstance(kind, str) and kind.startswith("torch.cuda."):
        kind = getattr(torch.cuda, kind.removeprefix("torch.cuda."), kind)
    if is_cuda := isinstance(kind, _TensorType):
        torch.set_default_dtype(kind.dtype)
        torch.Tensor.__new__ = staticmethod(_new_tensor)  # type: ignore[method-assign, assignment]
    else:
        stock(kind)
    if is_cuda or _is_default_type:
        torch.set_default_device("cuda" if is_cuda else None)
    _is_default_type = is_cuda


def _new_tensor(cls: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    """``torch.Tensor(...)`` follows the default type, though not the default device."""
    __tracebackhide__ = True
    tensor: Any = torch._C.TensorBase.__new__(cls, *args, **kwargs)
    is_given = kwargs.get("device") is not None or (args and isinstance(args[0], torch.Tensor))
    return tensor.cuda() if _is_default_type and cls is torch.Tensor and not is_given else tensor


def _reduce(stock: Callable[..., Any], tensor: torch.Tensor) -> Any:
    """Send the storage as that of any simulated device, where PyTorch would ask the driver for a handle."""
    __tracebackhide__ = True
    if not tensor.is_cuda or not layouts.is_dense(tensor) or (tensor.requires_grad and not tensor.is_leaf):
        return stock(tensor)
    layout = (tensor.storage_offset(), tensor.size(), tensor.stride(), tensor.requires_grad)
    return reductions.rebuild_tensor, (type(tensor), tensor._typed_storage(), layout)
