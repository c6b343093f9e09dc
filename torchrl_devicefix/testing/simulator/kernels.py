"""The device's operators: each checks its arguments, and runs the CPU's kernel on the same bytes."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any

import torch

from torchrl_devicefix.devices.backends import CPU
from torchrl_devicefix.diagnostics.traffic import RULES, as_tensor
from torchrl_devicefix.testing.simulator import (
    NotSimulatedError,
    capture,
    copies,
    draws,
    extra_kernels,
    fused_cells,
    layouts,
    memory,
    missing_kernels,
    tally,
    usage,
    waits,
)
from torchrl_devicefix.testing.simulator.memory import DEVICE, on_device, to_host
from torchrl_devicefix.testing.simulator.mixing import MixingRule
from torchrl_devicefix.testing.simulator.verdicts import Verdict, judge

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
    "_nested_view_from_buffer",
)
# These have no CPU kernel of their own, and choose one by the device.
_CONVOLUTIONS = ("convolution", "_convolution", "convolution_backward")
# Batch normalisation writes to these, though its schema does not say so.
_CHANGED_UNDECLARED = {"running_mean", "running_var"}
_HOST_IS_FULL = re.compile(r"DefaultCPUAllocator: .* allocate (\d+) bytes")
_HOST_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)


def register() -> tuple[torch.library.Library, ...]:
    """Give the device its kernels. They last for as long as the returned libraries do."""
    names = [*_registered_for("CPU"), *extra_kernels.names()]
    # A kernel each, because a fallback written in Python fails while a TorchDispatchMode is on the stack.
    kernels: dict[str, Callable[..., Any]] = {
        name: functools.partial(_run_by_name, name) for name in (*names, *_CONVOLUTIONS)
    }
    kernels |= {name: functools.partial(operator(name).redispatch, memory.CPU_KERNEL) for name in _METADATA_ONLY}
    kernels |= {
        "copy_": copies.copy,
        "_to_copy": copies.to_copy,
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
    for layout, shell_only in layouts.SHELL_ONLY.items():
        host_key = torch._C.DispatchKeySet(torch._C._parse_dispatch_key(f"{layout}CPU"))  # type: ignore[arg-type]
        for name in {*_registered_for(f"{layout}CPU"), "_to_copy"}:
            kernel = copies.to_copy if name == "_to_copy" else functools.partial(_run_by_name, name)
            if name in shell_only.split():
                kernel = functools.partial(operator(name).redispatch, host_key)
            library.impl(name, kernel, f"{layout}PrivateUse1")
    library.impl("_pin_memory", lambda tensor, device=None: memory.pin(tensor.clone()), "CPU")
    library.impl("is_pinned", memory.is_pinned, "CPU")
    everything.fallback(_run, "PrivateUse1")  # for the operators of extensions
    everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    return library, everything


def _registered_for(key: Any) -> list[str]:
    names = torch._C._dispatch_get_registrations_for_dispatch_key(key)
    return [name.removeprefix("aten::") for name in names if name.startswith("aten::")]


def operator(name: str) -> Op:
    packet, _, overload = name.partition(".")
    return getattr(getattr(aten, packet), overload or "default")


def _run_by_name(name: str, /, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    return _run(operator(name), *args, **kwargs)


def _run(op: Op, /, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    with torch._C.DisableTorchFunction(), torch._C._ExcludeDispatchKeyGuard(_HOST_AUTOCAST):
        try:
            return _host_kernel(op)(args, kwargs)
        except TypeError as error:  # PyTorch would swallow it, and blame the operands of the script's `a + b`
            if judge(error) is Verdict.NOT_SIMULATED:
                raise NotSimulatedError(f"The simulator has failed in {op}.") from error
            raise


class _HostKernel:
    def __init__(self, op: Op) -> None:
        self._op = op
        self._name = op.overloadpacket.__name__
        self._as_on_cuda = extra_kernels.host_kernel(op)
        self._mixing = MixingRule(op)
        self._traffic = RULES.get(op.name().removeprefix("aten::"))
        self._draws = torch.Tag.nondeterministic_seeded in op.tags
        takes_numbers = torch._C._should_allow_numbers_as_tensors(self._name)
        kinds = [argument.type.kind() for argument in op._schema.arguments]
        self._tensor_slots = [] if takes_numbers else [i for i, kind in enumerate(kinds) if kind == "TensorType"]

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        __tracebackhide__ = True
        memory.claim_for_this_process()
        device = self._mixing.device_of(args, kwargs)
        self._mixing.check(device, args, kwargs)
        if kwargs.get("pin_memory"):
            raise RuntimeError("Only dense CPU tensors can be pinned")
        if self._traffic and waits.matter() and self._traffic(*args, **kwargs).waits:
            waits.wait(device)
        args = self._with_numbers_as_tensors(args)
        if device != DEVICE:
            missing_kernels.check(self._name.removesuffix("_"), args)
            if (graph := capture.current()) and not self._name.startswith("empty"):
                changed = self._mixing.written | _CHANGED_UNDECLARED
                written = [value for name, value in self._mixing.named(args, kwargs) if name in changed]
                return graph.record(functools.partial(self._launch, device), args, kwargs, written)
        return self._launch(device, *args, **kwargs)

    def _launch(self, device: torch.device, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        tally.count(tally.OPERATORS)
        aliases = _Aliases(device)
        host_args, host_kwargs = aliases.lower(args), {name: aliases.lower(value) for name, value in kwargs.items()}
        try:
            if device == DEVICE:
                result = self._op(*host_args, **host_kwargs)
            elif self._draws:
                result = draws.run(self._op, device, host_args, host_kwargs)
            else:
                result = self._as_on_cuda(*host_args, **host_kwargs)
        except RuntimeError as error:
            if not (request := _HOST_IS_FULL.search(str(error))):
                raise
        else:
            return self._finish(aliases, result, args, kwargs)
        if device != DEVICE:
            usage.check_room(device.index, int(request[1]))
        raise NotSimulatedError(f"The host has no room for a device tensor of {request[1]} bytes.")

    def _finish(self, aliases: _Aliases, result: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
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

    def __init__(self, device: torch.device) -> None:
        self._device = device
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
        return CPU if type(value) is type(CPU) and memory.device_named(value) else value

    def lift(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            original = self._originals.get(id(value))
            return copies.allocated(value, self._device) if original is None else original
        if isinstance(value, list | tuple):
            return type(value)([self.lift(item) for item in value])
        return value


def _can_swap_data(tensor: torch.Tensor, data: torch.Tensor) -> bool:
    """``tensor.data = data`` works between dense CPU and CUDA tensors, so ``Module.to`` keeps Parameter objects."""
    with torch._C.DisableTorchFunction():
        if not (layouts.is_dense(tensor) and layouts.is_dense(data)):
            return (tensor.layout, tensor.device.type) == (data.layout, data.device.type)
        return all(one.is_cpu or on_device(one) for one in (tensor, data))
