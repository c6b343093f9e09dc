"""The device's operators: each checks its arguments, and runs the CPU's kernel on the same bytes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from torchrl_devicefix.devices.backends import CPU
from torchrl_devicefix.diagnostics.traffic import RULES, as_tensor
from torchrl_devicefix.testing.simulator import fused_cells, in_flight, memory, options
from torchrl_devicefix.testing.simulator.memory import NAME, is_simulated, on_device, to_host
from torchrl_devicefix.testing.simulator.mixing import MixingRule

aten = torch.ops.aten
Op = torch._ops.OpOverload

_METADATA_ONLY = (
    "as_strided",
    "view",
    "_reshape_alias",
    "unfold",
    "view_as_real",
    "view_as_complex",
    "set_.source_Tensor",
    "set_.source_Storage",
    "set_.source_Storage_storage_offset",
    "is_set_to",
)
# These have no CPU kernel of their own, and choose one by the device.
_CONVOLUTIONS = ("convolution", "_convolution", "convolution_backward")


def register() -> tuple[torch.library.Library, ...]:
    """Give the device its kernels. They last for as long as the returned libraries do."""
    with_cpu_kernel = torch._C._dispatch_get_registrations_for_dispatch_key("CPU")  # type: ignore[arg-type]
    names = [name.removeprefix("aten::") for name in with_cpu_kernel if name.startswith("aten::")]
    # A kernel each, because a fallback written in Python fails while a TorchDispatchMode is on the stack.
    kernels: dict[str, Callable[..., Any]] = {
        name: functools.partial(_run_by_name, name) for name in (*names, *_CONVOLUTIONS)
    }
    kernels |= {name: functools.partial(_op(name).redispatch, memory.CPU_KERNEL) for name in _METADATA_ONLY}
    kernels |= {
        "copy_": _copy,
        "_to_copy": _to_copy,
        "_lazy_clone": torch.clone,  # copy on write needs an allocator
        "record_stream": lambda tensor, stream: None,
    }
    composites: dict[str, Callable[..., Any]] = {
        "_has_compatible_shallow_copy_type": _can_swap_data,
        "_thnn_fused_lstm_cell": fused_cells.lstm,
        "_thnn_fused_gru_cell": fused_cells.gru,
    }
    library, everything = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    for name, kernel in (kernels | composites).items():
        library.impl(name, kernel, "PrivateUse1")
    for name, kernel in composites.items():
        library.impl(name, kernel, "AutogradPrivateUse1")
    library.impl("_pin_memory", lambda tensor, device=None: memory.pin(tensor.clone()), "CPU")
    library.impl("is_pinned", memory.is_pinned, "CPU")
    everything.fallback(_run, "PrivateUse1")  # for the operators of extensions
    everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    return library, everything


def _op(name: str) -> Op:
    packet, _, overload = name.partition(".")
    return getattr(getattr(aten, packet), overload or "default")


def _run_by_name(name: str, /, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    return _run(_op(name), *args, **kwargs)


def _run(op: Op, /, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    with torch._C.DisableTorchFunction():
        return _host_kernel(op)(args, kwargs)


class _HostKernel:
    def __init__(self, op: Op) -> None:
        self._op = op
        self._mixing = MixingRule(op)
        self._traffic = RULES.get(op.name().removeprefix("aten::"))
        takes_numbers = torch._C._should_allow_numbers_as_tensors(op.overloadpacket.__name__)
        kinds = [argument.type.kind() for argument in op._schema.arguments]
        self._tensor_slots = [] if takes_numbers else [i for i, kind in enumerate(kinds) if kind == "TensorType"]

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        __tracebackhide__ = True
        memory.claim_for_this_process()
        self._mixing.check(args, kwargs)
        if kwargs.get("pin_memory"):
            raise RuntimeError("Only dense CPU tensors can be pinned")
        args = self._with_numbers_as_tensors(args)
        if in_flight.copies and self._traffic and self._traffic(*args, **kwargs).waits:
            in_flight.land()
        aliases = _Aliases()
        result = self._op(*aliases.lower(args), **{name: aliases.lower(value) for name, value in kwargs.items()})
        if self._mixing.written:
            for name, value in self._mixing.named(args, kwargs):
                if name in self._mixing.written and on_device(value):
                    memory.follow(value, aliases.lower(value))
        return aliases.lift(result)

    def _with_numbers_as_tensors(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """The dispatcher hands over a wrapped number as a Python number, which few operators take back."""
        for slot in self._tensor_slots:
            if slot < len(args) and isinstance(number := args[slot], bool | int | float | complex):
                peer = next(value for value in args if isinstance(value, torch.Tensor))
                tensor = as_tensor(number).to(torch.result_type(peer, number))
                args = (*args[:slot], tensor, *args[slot + 1 :])
        return args


_host_kernel = functools.cache(_HostKernel)


class _Aliases:
    """The host aliases of one call's tensors. A tensor that the kernel returns again is recognised."""

    def __init__(self) -> None:
        self._hosts: dict[int, torch.Tensor] = {}
        self._originals: dict[int, torch.Tensor] = {}

    def lower(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            host = self._hosts.get(id(value))
            if host is None:
                host = self._hosts[id(value)] = to_host(value) if on_device(value) else value
                self._originals[id(host)] = value
            return host
        if isinstance(value, list | tuple):
            return [self.lower(item) for item in value]
        return CPU if isinstance(value, torch.device) and is_simulated(value) else value

    def lift(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            original = self._originals.get(id(value))
            return _allocated(value) if original is None else original
        if isinstance(value, list | tuple):
            return type(value)([self.lift(item) for item in value])
        return value


def _allocated(host: torch.Tensor) -> torch.Tensor:
    options.check_dtype(host.dtype)
    return memory.to_device(host)


def _copy(target: torch.Tensor, source: Any, non_blocking: bool = False) -> torch.Tensor:
    with torch._C.DisableTorchFunction():
        host_source = _read_for_copy(as_tensor(source), target.device, non_blocking)
        (to_host(target) if on_device(target) else target).copy_(host_source)
        if non_blocking and target.is_cpu and "late_copies" in options.active:
            in_flight.hold_back(target)
    return target


def _to_copy(source: Any, *, device: Any = None, non_blocking: bool = False, **kwargs: Any) -> torch.Tensor:
    with torch._C.DisableTorchFunction():
        source = as_tensor(source)
        device = device or source.device
        stays = is_simulated(device)
        host_source = _read_for_copy(source, device, non_blocking)
        pinned = kwargs.pop("pin_memory", False) or non_blocking
        result = aten._to_copy.default(host_source, device=CPU if stays else device, **kwargs)
        if stays:
            return _allocated(result)
        if non_blocking and result.is_cpu and "late_copies" in options.active:
            in_flight.hold_back(result)
        return memory.pin(result) if pinned and result.is_cpu else result


def _read_for_copy(source: torch.Tensor, target: torch.device, non_blocking: bool) -> torch.Tensor:
    memory.claim_for_this_process()
    if in_flight.copies and source.numel() and source.device.type != target.type:
        if not non_blocking:
            in_flight.land()
        elif source.is_cpu:
            in_flight.land_into(source)
    return to_host(source) if on_device(source) else source


def _can_swap_data(tensor: torch.Tensor, data: torch.Tensor) -> bool:
    """``tensor.data = data`` works between dense CPU and CUDA tensors, so ``Module.to`` keeps Parameter objects."""
    with torch._C.DisableTorchFunction():
        return {tensor.device.type, data.device.type} <= {"cpu", NAME} and tensor.layout == data.layout
