"""Turns the CUDA devices among a call's arguments into the simulated ones that PyTorch's native code knows."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._device import DeviceContext

from torchrl_devicefix.testing.simulator import memory
from torchrl_devicefix.testing.simulator.cuda import runtime, stand_ins
from torchrl_devicefix.testing.simulator.generator import CountingGenerator, check_generator, makers

_Device = type(memory.DEVICE)
_SPARE_KEY = "TESTING_ONLY_GenericWrapper"  # counting transfers takes the other


def register() -> None:
    stand_ins.wrap_class("device", _make_device)
    makers["cuda"] = _make_generator
    for name in _operators_that_take("device", "generator"):
        if type(vars(torch).get(name)) is type(len):
            stand_ins.wrap_function(torch, name, call)
        if hasattr(torch._C.TensorBase, name) and name not in ("to", "is_pinned", "pin_memory"):
            stand_ins.wrap_method(torch.Tensor, name, call)
    stand_ins.wrap_function(torch, "asarray", call)
    stand_ins.wrap_function(torch._C._nested, "nested_tensor", call)  # type: ignore[attr-defined]
    for name in ("fftfreq", "rfftfreq"):
        stand_ins.wrap_function(torch.fft, name, call)
    for name in ("new", "new_tensor"):
        stand_ins.wrap_method(torch.Tensor, name, _call_on_own_device)
    stand_ins.wrap_function(torch._C._nn, "_parse_to", _parse_to)
    stand_ins.wrap_method(torch.Tensor, "to", _to)
    stand_ins.wrap_method(DeviceContext, "__torch_function__", _with_default_device)
    for name in ("import_ir_module", "import_ir_module_from_buffer"):
        stand_ins.wrap_function(torch._C, name, _load_script)
    make_wrapper = torch.Tensor._make_wrapper_subclass
    torch.Tensor._make_wrapper_subclass = staticmethod(  # type: ignore[method-assign]
        lambda *args, **kwargs: call(make_wrapper, *(slot(a) if type(a) is _Device else a for a in args), **kwargs)
    )


def catch_other_factories() -> torch.library.Library:
    """``torch.ops`` and a factory that was bound before the pose reach the dispatcher with CUDA's own name."""
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a CUDA build's kernels are overridden
        for op in (torch.ops.aten.empty.memory_format, torch.ops.aten.empty_strided.default):
            library.impl(op, functools.partial(call, op), "CUDA")
    return library


def pin_for_native_code() -> tuple[torch.library.Library, ...]:
    """DDP asks for pinned memory from C++, in a backward pass, when it looks for unused parameters.

    A kernel at a spare dispatch key serves it. That key is on only in the backward passes of a distributed process.
    """
    library, everything = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    spare: Any = torch._C._parse_dispatch_key(_SPARE_KEY)
    empty = torch.ops.aten.empty_strided.default

    def empty_and_pinned(*args: Any, **kwargs: Any) -> torch.Tensor:
        __tracebackhide__ = True
        with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(spare)):
            return call(empty, *args, **kwargs)

    def run_backward(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if not torch.distributed.is_initialized():
            return stock(*args, **kwargs)
        with torch._C._IncludeDispatchKeyGuard(spare):
            return stock(*args, **kwargs)

    everything.fallback(torch.library.fallthrough_kernel, _SPARE_KEY)
    library.impl(empty, empty_and_pinned, _SPARE_KEY)
    stand_ins.wrap_function(torch.autograd, "_engine_run_backward", run_backward)
    return library, everything


def gpu(device: Any) -> torch.device | None:
    """The posed GPU that an argument names, if it names one. As on a real one, this starts CUDA."""
    __tracebackhide__ = True
    if isinstance(device, int) and not isinstance(device, bool):
        device = _Device("cuda", device)
    elif isinstance(device, str) and device.startswith("cuda"):
        device = _Device(device)
    elif type(device) is not _Device or device.type != "cuda":
        return None
    torch.cuda._lazy_init()
    return _Device("cuda", runtime.current_device() if device.index is None else runtime.checked(device.index))


def slot(device: Any) -> Any:
    """PyTorch's name for a posed GPU. Anything else is returned as it is."""
    posed = gpu(device)
    return device if posed is None else memory.slots[posed]


def call(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    if not kwargs:
        return stock(*args)
    if isinstance(generator := kwargs.get("generator"), CountingGenerator):
        check_generator(generator, _device_of_result(args, kwargs))
    if (device := kwargs.get("device")) is not None:
        kwargs["device"] = slot(device)
    if kwargs.get("pin_memory") and _device_of_result(args, kwargs).type == "cpu":
        torch.cuda._lazy_init()
        return memory.pin(stock(*args, **kwargs | {"pin_memory": False}))
    return stock(*args, **kwargs)


def _operators_that_take(*names: str) -> list[str]:
    schemas = (schema for schema in torch._C._jit_get_all_schemas() if schema.name.startswith("aten::"))
    return sorted({s.name.removeprefix("aten::") for s in schemas if any(a.name in names for a in s.arguments)})


def _device_of_result(args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.device:
    if kwargs.get("device") is not None:
        device = torch.device(kwargs["device"])
        return memory.names.get(device, device)
    tensors = (value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor))
    return next((tensor.device for tensor in tensors), None) or torch.get_default_device()


def _make_device(stock: Callable[..., torch.device], *args: Any, **kwargs: Any) -> torch.device:
    """A bare index means the current accelerator, which to PyTorch's native code is the slot."""
    __tracebackhide__ = True
    device = stock(*args, **kwargs)
    return stock("cuda", device.index) if isinstance((*args, *kwargs.values())[0], int) else device


def _make_generator(device: torch.device) -> CountingGenerator:
    gpu(device)
    return CountingGenerator(device)


def _call_on_own_device(stock: Callable[..., Any], tensor: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """These take the index from the device guard, whose answer is always 0."""
    __tracebackhide__ = True
    if tensor.is_cuda and not (stock.__name__ == "new" and args and torch.is_tensor(args[0])):
        kwargs["device"] = tensor.device if kwargs.get("device") is None else kwargs["device"]
    return call(stock, tensor, *args, **kwargs)


def _to(stock: Callable[..., Any], tensor: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    return call(stock, tensor, *map(slot, args[:1]), *args[1:], **kwargs)


def _load_script(stock: Callable[..., Any], unit: Any, source: Any, device: Any, /, *args: Any) -> Any:
    __tracebackhide__ = True
    return stock(unit, source, slot(device), *args)


def _parse_to(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    __tracebackhide__ = True
    device, *rest = stock(*args, **kwargs)
    given = args[0] if args else kwargs.get("device")
    return torch.device(given) if isinstance(given, int) else memory.names.get(device, device), *rest


def _with_default_device(stock: Callable[..., Any], mode: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
    """``with torch.device("cuda")`` adds its device after the call has passed the stand-in."""
    __tracebackhide__ = True
    return stock(mode, stand_ins.functions.get(function, function), *args, **kwargs)
