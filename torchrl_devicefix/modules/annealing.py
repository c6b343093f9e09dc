"""Epsilon and sigma follow their linear schedule at any length and dtype.

Upstream subtracts one decrement at a time from a float32 buffer, which rounds each time. Here the value is
computed from the number of steps taken. The buffer stays in charge: when someone else has written to it, or has
changed the schedule, the number of steps is worked out from it again.
"""

from __future__ import annotations

import functools
import math
import operator
import struct
import weakref
from typing import Any, NamedTuple

import numpy as np
import torch
import torchrl.modules as stock
from torch import nn

from torchrl_devicefix.devices.backends import is_being_captured
from torchrl_devicefix.modules.moves import Move
from torchrl_devicefix.state import envelope
from torchrl_devicefix.swap import Fix, StandIn, Upstream, changed_results, fix, is_unmarked
from torchrl_devicefix.swap.overrides import stock_attribute
from torchrl_devicefix.swap.steering import shadowed

FIX = Fix(
    "exploration.annealing",
    "Epsilon and sigma drift or stall on long schedules and in half precision, and step(n) loops n times.",
    remedy="They follow the linear schedule at any length and dtype, and `step(n)` takes constant time.",
)
# Neighbouring steps of a long schedule share one float32 value, so the count is kept as well: on the module as a
# plain float, and in the `_metadata` of its state dict, which stock ignores.
_STEPS = "_annealed_steps"
_METADATA_KEY = "torchrl_devicefix.annealing"
_OWN_STEP = {
    cls: StandIn(FIX, cls, "step")
    for cls in (stock.EGreedyModule, stock.AdditiveGaussianModule, stock.OrnsteinUhlenbeckProcessModule)
}


class _Schedule(NamedTuple):
    start: float
    end: float
    length: float

    def value(self, steps: float) -> float:
        return self.end if steps >= self.length else self.start - (self.start - self.end) * (steps / self.length)

    def steps_at(self, value: float, dtype: torch.dtype, remembered: float | None) -> float:
        """Where ``value``, which was rounded to ``dtype``, lies. Whole steps are preferred."""
        if remembered is not None and _rounds_to(self.value(remembered), value, dtype):
            return remembered
        steps = (self.start - value) / (self.start - self.end) * self.length
        return float(round(steps)) if _rounds_to(self.value(round(steps)), value, dtype) else steps


def _rounds_to(exact: float, stored: float, dtype: torch.dtype) -> bool:
    if dtype.itemsize < 4:
        return torch.tensor(exact, dtype=dtype, device="cpu").item() == stored
    # A float64 buffer may have been a float32 one when it was written.
    return stored in (exact, struct.unpack("f", struct.pack("f", exact))[0])


def _schedule_buffers(module: nn.Module) -> tuple[str, str, str]:
    name = "sigma" if isinstance(module, stock.AdditiveGaussianModule) else "eps"
    return name, f"{name}_init", f"{name}_end"


def _read(tensors: list[Any]) -> list[float] | None:
    """The values of one-element tensors, in at most one download. ``None`` if they cannot be had."""
    for tensor in tensors:
        if not isinstance(tensor, torch.Tensor) or tensor.numel() != 1 or tensor.is_meta:
            return None
    if is_being_captured(tensors[0]):  # a graph can hold only upstream's step, which stays on the device
        return None
    if tensors[0].is_cpu:
        return [tensor.item() for tensor in tensors]
    return torch.stack([tensor.to(tensors[0].device).reshape(()) for tensor in tensors]).tolist()


def _advance(module: Any, frames: int) -> bool:
    """Take ``frames`` steps, or return ``False`` if the module's settings are unreadable or no falling line."""
    tensors = [getattr(module, name) for name in _schedule_buffers(module)]
    if (values := _read(tensors)) is None:
        return False
    buffer, (value, start, end) = tensors[0], values
    schedule = _Schedule(start, end, float(module.annealing_num_steps))
    if not (start >= end and schedule.length >= 0 and math.isfinite(value + start + end)):
        return False
    if start == end or schedule.length == math.inf:
        buffer.data.fill_(max(value, end))
    elif schedule.length == 0:
        buffer.data.fill_(end)
    else:
        steps = schedule.steps_at(value, buffer.dtype, vars(module).get(_STEPS)) + frames
        vars(module)[_STEPS] = min(steps, schedule.length)
        buffer.data.fill_(schedule.value(steps))
        if is_unmarked(FIX) and not _is_stocks_step(schedule, value, frames, schedule.value(steps), buffer.dtype):
            changed_results(FIX)
    return True


def _is_stocks_step(schedule: _Schedule, value: float, frames: int, exact: float, dtype: torch.dtype) -> bool:
    """Stock subtracts one rounded step after another."""
    number = np.float64 if dtype == torch.float64 else np.float32
    own, start, end = number(value), number(schedule.start), number(schedule.end)
    for _ in range(frames):
        if own == end:
            break
        own = max(end, own - (start - end) / number(schedule.length))
    return bool(own == number(exact))


def _step(self: Any, upstream: Upstream, frames: int = 1) -> None:
    if torch.compiler.is_compiling():
        return _step_in_graph(getattr(self, _schedule_buffers(self)[0]), _lend(self, id(self)), frames)
    frames = operator.index(frames)
    reviewed = not any(step.replaced(cls) for cls, step in _OWN_STEP.items() if isinstance(self, cls))
    refused = isinstance(self, stock.OrnsteinUhlenbeckProcessModule) and self.annealing_num_steps <= 0
    if frames > 0 and (refused or not reviewed or not _advance(self, frames)):
        upstream(frames)


_lent: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


@torch.compiler.assume_constant_result
def _lend(module: Any, handle: int) -> int:
    _lent[handle] = module
    return handle


@torch.library.custom_op("torchrl_devicefix::anneal", mutates_args=("buffer",), tags=(torch.Tag.cudagraph_unsafe,))
def _step_in_graph(buffer: torch.Tensor, handle: int, frames: int) -> None:
    """One opaque operator, since the count is on the host. ``buffer`` may be the compiler's copy of the module's."""
    module = _lent[handle]
    with shadowed(module, **{_schedule_buffers(module)[0]: buffer}):
        stock_step = stock_attribute(next(cls for cls in _OWN_STEP if isinstance(module, cls)), "step")
        _step(module, functools.partial(stock_step, module), frames)


def _apply(self: Any, upstream: Upstream, fn: Move, *args: Any, **kwargs: Any) -> Any:
    before = {name: self._buffers.get(name) for name in _schedule_buffers(self)}
    result = upstream(fn, *args, **kwargs)
    for name, old in before.items():
        new = self._buffers.get(name)
        if old is not None and new.dtype != old.dtype and new.dtype.itemsize < 4:
            changed_results(FIX)
            self._buffers[name] = old.to(torch.float32).to(new.device)
    return result


def _save(self: Any, upstream: Upstream, destination: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
    upstream(destination, prefix, *args, **kwargs)
    metadata = getattr(destination, "_metadata", {}).get(prefix[:-1])
    if metadata is not None and _STEPS in vars(self):
        metadata[_METADATA_KEY] = envelope.stamp(steps=vars(self)[_STEPS])


def _load(self: Any, upstream: Upstream, state: Any, prefix: str, metadata: Any, *args: Any, **kwargs: Any) -> None:
    upstream(state, prefix, metadata, *args, **kwargs)
    if saved := envelope.note(metadata, _METADATA_KEY):
        vars(self)[_STEPS] = saved["steps"]
    elif prefix + _schedule_buffers(self)[0] in state:
        vars(self).pop(_STEPS, None)


class EGreedyAnnealing(stock.EGreedyModule):
    step = fix(FIX)(_step)
    _apply = fix(FIX)(_apply)
    _save_to_state_dict = fix(FIX)(_save)
    _load_from_state_dict = fix(FIX)(_load)


class GaussianAnnealing(stock.AdditiveGaussianModule):
    step = fix(FIX)(_step)
    _apply = fix(FIX)(_apply)
    _save_to_state_dict = fix(FIX)(_save)
    _load_from_state_dict = fix(FIX)(_load)


class OrnsteinUhlenbeckAnnealing(stock.OrnsteinUhlenbeckProcessModule):
    step = fix(FIX)(_step)
    _apply = fix(FIX)(_apply)
    _save_to_state_dict = fix(FIX)(_save)
    _load_from_state_dict = fix(FIX)(_load)
