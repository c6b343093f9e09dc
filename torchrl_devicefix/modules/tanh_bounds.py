"""``TanhNormal`` is built without waiting for the device.

Upstream asks the device three questions about the bounds for each distribution. Here the host answers them: from
numbers and host tensors as they are now, and from a device tensor's values as they were when it was last written to.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.distributions import TanhTransform
from torch.utils.weak import WeakIdKeyDictionary
from torchrl.modules.distributions import continuous

from torchrl_devicefix.devices.backends import is_capturing, stages_uploads
from torchrl_devicefix.replaying.purity import asked_again
from torchrl_devicefix.swap import Fix, StandIn, Upstream, fix

FIX = Fix(
    "modules.tanh_bounds",
    "TanhNormal waits for the device three times to check its bounds, whenever an actor makes one.",
    remedy="Bounds on a device are read once after each change, and others without the device.",
)
_BUILDING = StandIn(FIX, continuous.TanhNormal, wraps=("__init__",))
_MOST_VALUES = 512  # torch compares more of them faster than Python does
_CLOSE = 2**-6  # a difference that survives rounding to any floating-point dtype
_LARGEST = torch.finfo(torch.float16).max
_UNSEEN_WRITE = (
    "The bounds of a TanhNormal were changed on the device through .data or by a CUDA graph. Write to the tensor "
    "itself, or switch the fix modules.tanh_bounds off."
)
_read_from_devices = WeakIdKeyDictionary()


class BuiltWithoutWaiting(continuous.TanhNormal):
    @fix(FIX)
    def __init__(self, upstream: Upstream, *args: Any, **kwargs: Any) -> None:
        if torch.compiler.is_compiling() or not _build(self, *args, **kwargs):
            upstream(*args, **kwargs)


@asked_again
def rescaled_sides(low: Any, high: Any) -> tuple[bool, bool] | None:
    """Whether ``low`` differs from -1, and ``high`` from 1. ``None`` unless they are plainly in order."""
    lows, highs = _values(low), _values(high)
    if not lows or not highs:
        return None
    if type(low) is type(high) is torch.Tensor and low.dtype == high.dtype and low.shape == high.shape:
        in_order = low.device == high.device and all(map(operator.gt, highs, lows))
    else:
        is_broadcast = type(low) is not torch.Tensor or type(high) is not torch.Tensor
        in_order = is_broadcast and all(b - a > _CLOSE * max(abs(a), abs(b), _CLOSE) for a in lows for b in highs)
    return (lows.count(-1) < len(lows), highs.count(1) < len(highs)) if in_order else None


def _values(bound: Any) -> list[float] | None:
    if type(bound) in (int, float):
        might_round_to_one = 0 < abs(abs(bound) - 1) < _CLOSE
        return None if might_round_to_one or abs(bound) > _LARGEST else [bound]
    if type(bound) is not torch.Tensor or bound.requires_grad or bound.is_meta or bound.numel() > _MOST_VALUES:
        return None
    if not bound.is_floating_point() or bound.layout != torch.strided:
        return None
    if bound.is_cpu or bound.is_inference():  # the latter counts no writes
        return _flat(bound)
    stamp = bound._version, bound.data_ptr(), bound.shape
    known = _read_from_devices.get(bound)
    if known is None or known[0] != stamp:
        known = _read_from_devices[bound] = stamp, _flat(bound)
    return known[1]


def _flat(bound: torch.Tensor) -> list[float]:
    values: Any = [bound.tolist()]
    for _ in range(bound.ndim):
        values = [value for row in values for value in row]
    return values


def _build(
    distribution: Any,
    loc: Any = None,
    scale: Any = None,
    upscale: Any = 5.0,
    low: Any = -1.0,
    high: Any = 1.0,
    event_dims: int | None = None,
    tanh_loc: bool = False,
    safe_tanh: bool = True,
    *surplus: Any,
    **unknown: Any,
) -> bool:
    """False, with nothing done, where upstream converts an argument, raises, or asks the device nothing."""
    if surplus or unknown or type(loc) is not torch.Tensor or not isinstance(scale, torch.Tensor):
        return False
    device = loc.device
    if scale.device != device or loc.is_meta or torch._C._are_functorch_transforms_active() or is_capturing(device):
        return False
    if not _BUILDING.holds(distribution) or (sides := rescaled_sides(low, high)) is None:
        return False
    is_remembered = any(type(side) is torch.Tensor and not side.is_cpu for side in (low, high))
    low, high = _on(device, low), _on(device, high)
    if is_remembered:  # not every write is counted, so the device confirms the answer in its own time
        torch._assert_async((high > low if any(sides) else (high == 1) & (low == -1)).all(), _UNSEEN_WRITE)
    squash = continuous.SafeTanhTransform() if safe_tanh else TanhTransform()
    if any(sides):
        stretch = continuous._PatchedAffineTransform((high + low) / 2, (high - low) / 2)
        squash = continuous._PatchedComposeTransform([squash, stretch])
    distribution.non_trivial_min, distribution.non_trivial_max = sides
    distribution.low, distribution.high, distribution._t = low, high, squash
    distribution.tanh_loc, distribution.device = tanh_loc, device
    distribution.upscale = _on(device, upscale) if isinstance(upscale, torch.Tensor) else upscale
    distribution._event_dims = min(1, loc.ndim) if event_dims is None else event_dims
    distribution.update(loc, scale)
    return True


def _on(device: torch.device, value: Any) -> torch.Tensor:
    if not isinstance(value, torch.Tensor):
        return torch.full((), value, device=device)  # as_tensor would upload it, and wait
    return value if value.device == device else value.to(device, non_blocking=stages_uploads(device))
