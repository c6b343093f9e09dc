"""Moving what a module holds outside its parameters and buffers: specs, and constants such as bounds.

No state dict holds their values, so nothing could restore them after ``to("meta")`` or ``to_empty``. They keep
their values through both, and wait on the CPU while their module is on the meta device.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from tensordict import TensorDictBase
from torchrl.data import Bounded, Choice, Composite, Stacked, StackedComposite, TensorSpec

from torchrl_devicefix.devices.backends import CPU

_T = TypeVar("_T")
_Route = Callable[[torch.device, torch.dtype], tuple[torch.device, torch.dtype]]
# Some specs' own `to` drops these.
_SETTINGS = ("use_register", "remove_singleton", "_provisional_n")


def follow(value: _T, fn: Callable[[torch.Tensor], torch.Tensor]) -> _T:
    """Give ``value`` the device and floating-point dtype that the ``fn`` of ``Module._apply`` gives a tensor.

    Args:
        value: A spec, a tensor, or dicts, lists, tuples and tensordicts of them. It is never changed. Tensors
            that require a gradient belong to some module, which moves them, and are left alone.
        fn: It is only tried on empty tensors.

    Returns:
        ``value`` itself if it is in place already, and otherwise a copy.
    """

    @functools.cache
    def route(device: torch.device, dtype: torch.dtype) -> tuple[torch.device, torch.dtype]:
        try:
            probe = fn(torch.empty(0, device=device, dtype=dtype))
        except (TypeError, RuntimeError):
            if dtype != torch.float64:
                raise
            return route(device, torch.float32)  # the device has no float64
        return probe.device, probe.dtype

    return _routed(value, route)


def place(value: _T, device: torch.device | None = None, dtype: torch.dtype | None = None) -> _T:
    """Like ``follow``, for a known destination. ``None`` keeps the device or the dtype."""
    return follow(value, lambda probe: probe.to(device=device, dtype=dtype))


def _destination(device: torch.device | None, dtype: Any, route: _Route) -> tuple[torch.device, Any]:
    floating = isinstance(dtype, torch.dtype) and dtype.is_floating_point
    to_device, to_dtype = route(_real(device), dtype if floating else torch.uint8)
    return _real(to_device), to_dtype if floating and to_dtype.is_floating_point else dtype


def _real(device: torch.device | None) -> torch.device:
    return CPU if device is None or device.type == "meta" else device


def _routed(value: Any, route: _Route) -> Any:
    if isinstance(value, torch.Tensor):
        return _routed_tensor(value, route)
    if isinstance(value, Stacked | StackedComposite):
        parts = _routed(value._specs, route)
        return value if parts is value._specs else type(value)(*parts, dim=value.dim)
    if isinstance(value, Choice):
        choices = _routed(value._choices, route)
        return value if choices is value._choices else type(value)(choices)
    if isinstance(value, Composite):
        return _routed_composite(value, route)
    if isinstance(value, TensorSpec):
        return _routed_leaf(value, route)
    if isinstance(value, TensorDictBase) and not isinstance(value, torch.nn.Module):
        return _routed_tensordict(value, route)
    if isinstance(value, dict):
        entries = {key: _routed(entry, route) for key, entry in value.items()}
        return value if all(entries[key] is entry for key, entry in value.items()) else entries
    if type(value) in (list, tuple):
        items = [_routed(item, route) for item in value]
        return value if all(new is old for new, old in zip(items, value, strict=True)) else type(value)(items)
    return value


def _routed_tensor(tensor: torch.Tensor, route: _Route) -> torch.Tensor:
    if tensor.requires_grad or isinstance(tensor, torch.nn.Parameter):
        return tensor
    if tensor.is_meta:
        _warn_of_lost_values("A tensor")
        return tensor
    return tensor.to(*_destination(tensor.device, tensor.dtype, route))


def _routed_tensordict(tensordict: TensorDictBase, route: _Route) -> TensorDictBase:
    before = dict(tensordict.items())
    entries = _routed(before, route)
    return tensordict if entries is before else tensordict.empty().clear_device_().update(entries)


def _routed_composite(spec: Composite, route: _Route) -> Composite:
    before = dict(spec.items())
    entries = _routed(before, route)
    device: torch.device | None = _destination(spec.device, None, route)[0]
    stays_unset = spec.device is None and device == CPU
    if stays_unset or any(entry is not None and entry.device != device for entry in entries.values()):
        device = None
    if entries is before and device == spec.device:
        return spec
    return type(spec)(
        entries,
        shape=spec.shape,
        device=device,
        data_cls=spec.data_cls,
        step_mdp_static=spec.step_mdp_static,
        names=spec.names if spec._has_names() else None,
    )


def _routed_leaf(spec: TensorSpec, route: _Route) -> TensorSpec:
    if isinstance(spec, Bounded) and spec.device.type == "meta":
        _warn_of_lost_values("A Bounded spec")
        return spec
    device, dtype = _destination(spec.device, spec.dtype, route)
    if dtype == spec.dtype:
        moved = spec.to(device)
    elif dtype == torch.float64:  # only one of the two devices may have float64
        moved = spec.to(device).to(dtype)
    else:
        moved = spec.to(dtype).to(device)
    if moved is not spec:
        vars(moved).update({name: vars(spec)[name] for name in _SETTINGS if name in vars(spec)})
        if (mask := getattr(spec, "mask", None)) is not None:
            moved.update_mask(mask.to(device))  # type: ignore[attr-defined]
    return moved


def _warn_of_lost_values(what: str) -> None:
    warnings.warn(
        f"{what} that a module holds outside its state dict was built on the meta device, so it has no values to "
        "move and stays there. Build specs and bounds with device='cpu', also for a module on the meta device.",
        stacklevel=2,
    )
