"""A target updater moves the buffers of a target network by the rule that it has for the weights."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
import torchrl.objectives as stock
from tensordict import TensorDict
from torch import nn
from torchrl.modules import NoisyLinear

from torchrl_devicefix.objectives.slots import functional_pairs, slots_of
from torchrl_devicefix.objectives.ties import Tie, restore
from torchrl_devicefix.swap import Fix, Upstream, fix

FIX = Fix(
    "losses.target_buffers",
    "Target updaters skip buffers, so a target network never gets the trained one's BatchNorm statistics.",
    remedy="Buffers are updated with the weights.",
)
_KEYS = "_buffer_keys"  # on the updater, where compiled code can read them
_Key = tuple[str, tuple[str, ...]]


class CarriesBuffers(stock.TargetNetUpdater):
    @fix(FIX)
    def init_(self: Any, upstream: Upstream) -> None:
        upstream()
        vars(self)[_KEYS] = list(_buffer_keys(self))

    @fix(FIX)
    def step(self: Any, upstream: Upstream) -> None:
        upstream()
        if not hasattr(self, _KEYS) and not torch.compiler.is_compiling():  # it was made without this fix
            vars(self)[_KEYS] = list(_buffer_keys(self))
        keys = getattr(self, _KEYS, ())
        if not keys or (isinstance(self, stock.HardUpdate) and not self._copy_due):
            return
        with torch.no_grad():
            for name, key in keys:
                _carry(self, name, key)


def _buffer_keys(updater: Any) -> Iterator[_Key]:
    """The loss holds a shared trunk's weights as plain tensors too, so only the network tells what is a buffer."""
    loss = updater.loss_module
    pairs = (pair for pairs in functional_pairs(loss) for pair in pairs)
    # A noisy layer's buffers are a random draw, and a mean of draws is no draw.
    skipped = {
        leaf.path for own, leaf in pairs if isinstance(own.get(), nn.Parameter) or isinstance(own.owner, NoisyLinear)
    }
    for name in updater._source_names:
        for slot in slots_of(getattr(loss, name), f"{name}."):
            if slot.path not in skipped and not isinstance(slot.get(), nn.Parameter):
                yield name, slot.key


def _carry(updater: Any, name: str, key: tuple[str, ...]) -> None:
    loss = updater.loss_module
    source, target = getattr(loss, name).get(key), getattr(loss, f"target_{name}").get(key)
    if isinstance(source, nn.UninitializedBuffer):  # torch.compile cannot trace is_lazy
        return
    if source.shape != target.shape or source.dtype != target.dtype:  # the network has reassigned it
        slot = next(slot for slot in slots_of(getattr(loss, f"target_{name}")) if slot.key == key)
        slot.set(source.clone())
        restore(loss, [Tie({slot: slot.get()})])
    elif source.layout != torch.strided:
        target.copy_(source)
    elif isinstance(updater, stock.HardUpdate) or not source.is_floating_point():
        target.data.copy_(source)
    elif not _is_plainly_constant(source, target):
        mixed = _mixed(updater, source, target)
        target.data.copy_(torch.where(mixed.isnan(), source, mixed))  # infinite bounds and masks have no mean


def _is_plainly_constant(source: torch.Tensor, target: torch.Tensor) -> bool:
    """Saves mixing a large mask. Elsewhere than on the host, asking would cost more: a wait, or a graph break."""
    return source.is_cpu and not torch.compiler.is_compiling() and torch.equal(source, target)


def _mixed(updater: Any, source: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    if isinstance(updater, stock.SoftUpdate):
        return target.lerp(source, 1 - updater.eps)
    if torch.equal(source, target):  # the user's own rule might round a constant
        return target
    updater._step(TensorDict(buffer=source), mixed := TensorDict(buffer=target.clone()))
    return mixed["buffer"]
