"""Buffers whose values must outlast a cast to half precision, the meta device or ``to_empty``."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torchrl.modules import ValueNorm
from torchrl.objectives import ExponentialQuadraticCost, LossModule
from torchrl.objectives.value import ValueEstimatorBase

from torchrl_devicefix.objectives.slots import Slot
from torchrl_devicefix.swap import changed_results

DISCOUNTS = ("gamma", "lmbda", "discount")
# Their buffers are discounts, slow running averages, or go to kernels that have no half precision.
_PRECISE = (ValueEstimatorBase, ValueNorm, ExponentialQuadraticCost)
# Made on first use, so that a checkpoint may lack it.
LATE_TARGET_ENTROPY = "target_entropy_buffer"
# A module on the meta device keeps its constants here, as a dict of CPU tensors.
_SET_ASIDE = "_constants_while_on_meta"


def is_constant(slot: Slot) -> bool:
    """Whether the slot is a buffer that a checkpoint may not restore, or one that must not be rounded."""
    if not slot.registered or isinstance(slot.get(), nn.Parameter) or is_lazy(slot.get()):
        return False
    late = isinstance(slot.owner, LossModule) and slot.key == (LATE_TARGET_ENTROPY,)
    return late or not slot.saved or _needs_precision(slot)


def _needs_precision(slot: Slot) -> bool:
    return isinstance(slot.owner, _PRECISE) or (isinstance(slot.owner, LossModule) and slot.key[0] in DISCOUNTS)


def at_least_single(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype


def widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(at_least_single(tensor.dtype))


def value_of(slot: Slot) -> torch.Tensor:
    """What the slot holds, or what it held before it went to the meta device."""
    tensor = slot.get()
    return vars(slot.owner).get(_SET_ASIDE, {}).get(slot.key[0], tensor) if tensor.is_meta else tensor


def put(slot: Slot, tensor: torch.Tensor, value: torch.Tensor) -> None:
    """Fill the slot with ``tensor``, and set ``value`` aside for as long as that is on the meta device."""
    slot.set(tensor)
    aside = dict(vars(slot.owner).pop(_SET_ASIDE, {}))
    aside.pop(slot.key[0], None)
    if tensor.is_meta and not value.is_meta:
        aside[slot.key[0]] = value.cpu()
    if aside:
        vars(slot.owner)[_SET_ASIDE] = aside


@contextlib.contextmanager
def constants_kept(slots: Iterable[Slot]) -> Iterator[None]:
    """Let a move choose the device of each constant, and its dtype within limits, but not its value."""
    before = [(slot, slot.get(), value_of(slot)) for slot in slots if is_constant(slot)]
    try:
        yield
    finally:
        for slot, held, value in before:
            moved = slot.get()
            if moved is not held:
                dtype = at_least_single(moved.dtype) if _needs_precision(slot) else moved.dtype
                if dtype != moved.dtype:
                    changed_results("losses.discount")
                source = moved if value.is_meta else value
                put(slot, source.to(moved.device, dtype), value)
