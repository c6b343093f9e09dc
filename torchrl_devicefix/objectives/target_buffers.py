"""A target updater moves the buffers and the frozen weights of a target network by its rule for the other weights."""

from __future__ import annotations

import operator
from typing import Any

import torch
import torchrl.objectives as stock
from tensordict import TensorDict
from torch import nn
from torch.nn.modules.batchnorm import _NormBase
from torchrl.modules import BatchRenorm1d, NoisyLinear

from torchrl_devicefix.objectives.slots import functional_pairs, slots_of
from torchrl_devicefix.objectives.target_leaves import LAZY, Key, recall, remember, selected_keys, tensors_at
from torchrl_devicefix.objectives.ties import Tie, restore
from torchrl_devicefix.swap import Fix, StandIn, Upstream, changed_results, fix, is_unmarked

FIX = Fix(
    "losses.target_buffers",
    "Target updaters skip buffers, such as BatchNorm's statistics, and weights that were frozen at the start.",
    remedy="They are updated with the other weights.",
)
# On the updater, where compiled code can read them: all that this fix carries, and the normalisers' part of it.
CARRIED, _STATISTICS = "_buffer_keys", "_statistics_keys"
_FEW = 64
_REQUIRES_GRAD = operator.attrgetter("requires_grad")
_SOFT_STEP = StandIn(FIX, stock.SoftUpdate, "_step", wraps=("step",))
_HARD_STEP = StandIn(FIX, stock.HardUpdate, "_step", wraps=("step",))


class CarriesBuffers(stock.TargetNetUpdater):
    @fix(FIX)
    def init_(self: Any, upstream: Upstream) -> None:
        upstream()
        _note_keys(self)

    @fix(FIX)
    def step(self: Any, upstream: Upstream) -> None:
        if isinstance(self, stock.HardUpdate):
            is_plain = _HARD_STEP.holds(self) and not self._copy_due
        else:
            is_plain = isinstance(self, stock.SoftUpdate) and type(self.eps) is float and _SOFT_STEP.holds(self)
        if is_plain and self.initialized and (columns := recall(self, FIX.name)) and _step_at_once(self, *columns):
            return
        upstream()
        if not hasattr(self, _STATISTICS) and not torch.compiler.is_compiling():  # it was made without this fix
            _note_keys(self)
        if not isinstance(self, stock.HardUpdate) or self._copy_due:
            _carry_each(self, getattr(self, CARRIED, ()))
        if is_plain:
            remember(self, FIX.name, _columns(self))


def _note_keys(updater: Any) -> None:
    """The loss holds a shared trunk's weights as plain tensors too, so only the network tells what is a buffer."""
    loss = updater.loss_module
    own_slots = {leaf.path: own for pairs in functional_pairs(loss) for own, leaf in pairs}
    selected, carried, statistics = set(selected_keys(updater)), [], []
    for name in updater._source_names:
        for slot in slots_of(getattr(loss, name), f"{name}."):
            own = own_slots.get(slot.path, slot)
            if isinstance(own.get(), nn.Parameter):
                is_trained_elsewhere = own.get().requires_grad and not isinstance(slot.get(), nn.Parameter)
                if (name, slot.key) not in selected and not is_trained_elsewhere:
                    carried.append((name, slot.key))
            elif not isinstance(own.owner, NoisyLinear):  # its buffers are a random draw, and a mean of draws is none
                carried.append((name, slot.key))
                if isinstance(own.owner, _NormBase | BatchRenorm1d):
                    statistics.append((name, slot.key))
    vars(updater).update({CARRIED: carried, _STATISTICS: statistics})


def _columns(updater: Any) -> tuple[Any, ...]:
    """The sources and targets to mix, those to copy, and those that need a look at their values, by key."""
    mixed: tuple[list[torch.Tensor], list[torch.Tensor]] = [], []
    copied: tuple[list[torch.Tensor], list[torch.Tensor]] = [], []
    weights, statistics = selected_keys(updater), set(getattr(updater, _STATISTICS))
    for key in dict.fromkeys([*weights, *statistics]):
        source, target = tensors_at(updater.loss_module, *key)
        sources, targets = copied if key in statistics and not source.is_floating_point() else mixed
        sources.append(source)
        targets.append(target)
    others = (key for key in getattr(updater, CARRIED) if key not in statistics)
    return *mixed, *copied, {key: tensors_at(updater.loss_module, *key) for key in others}


def _step_at_once(
    updater: Any, sources: list[Any], targets: list[Any], counters: list[Any], copies: list[Any], others: dict[Key, Any]
) -> bool:
    """False if upstream has an error to raise."""
    if any(map(_REQUIRES_GRAD, targets)):
        return False
    if isinstance(updater, stock.HardUpdate):  # between two copies
        return True
    with torch.no_grad():  # through .data, as a backward pass that is still to come may have saved a target
        torch._foreach_lerp_([target.data for target in targets], sources, 1 - updater.eps)
        if counters:
            torch._foreach_copy_([copy.data for copy in copies], counters)
    _carry_each(updater, [key for key, pair in others.items() if not _is_small_constant(*pair)])
    return True


def _carry_each(updater: Any, keys: Any) -> None:
    for name, key in keys:
        with torch.no_grad():
            _carry(updater, name, key)


def _carry(updater: Any, name: str, key: tuple[str, ...]) -> None:
    loss = updater.loss_module
    source, target = tensors_at(loss, name, key)
    if isinstance(source, LAZY):
        return
    if source.shape != target.shape or source.dtype != target.dtype:  # the network has reassigned it
        changed_results(FIX)
        slot = next(slot for slot in slots_of(getattr(loss, f"target_{name}")) if slot.key == key)
        slot.set(source.clone())
        restore(loss, [Tie({slot: slot.get()})])
    elif source.layout != torch.strided:
        target.copy_(source)
    elif isinstance(updater, stock.HardUpdate) or not source.is_floating_point():
        if is_unmarked(FIX) and not _is_plainly_constant(source, target):
            changed_results(FIX)
        target.data.copy_(source)
    elif not _is_plainly_constant(source, target):
        changed_results(FIX)
        mixed = _mixed(updater, source, target)
        target.data.copy_(torch.where(mixed.isnan(), source, mixed))  # infinite bounds and masks have no mean


def _is_plainly_constant(source: torch.Tensor, target: torch.Tensor) -> bool:
    """Saves mixing a large mask. Elsewhere than on the host, asking would cost more: a wait, or a graph break."""
    return source.is_cpu and not torch.compiler.is_compiling() and torch.equal(source, target)


def _is_small_constant(source: torch.Tensor, target: torch.Tensor) -> bool:
    """Such as the bounds of actions. Python compares them without an operator."""
    if type(source) is not torch.Tensor or not source.is_cpu or source.layout != torch.strided or source.numel() > _FEW:
        return False
    return source.dtype == target.dtype and source.shape == target.shape and source.tolist() == target.tolist()


def _mixed(updater: Any, source: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    if isinstance(updater, stock.SoftUpdate):
        return target.lerp(source, 1 - updater.eps)
    if torch.equal(source, target):  # the user's own rule might round a constant
        return target
    updater._step(TensorDict(buffer=source), mixed := TensorDict(buffer=target.clone()))
    return mixed["buffer"]
