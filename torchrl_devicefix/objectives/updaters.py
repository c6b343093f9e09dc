"""Target updaters that follow their loss.

An updater keeps its own selection of the loss's tensors, and tensordict caches views of that selection. It leaves
a mark in the loss's cache, which every move, load and copy drops, and selects again when the mark is gone.
"""

from __future__ import annotations

from typing import Any

import torch
import torchrl.objectives as stock
from tensordict import TensorDict
from torch.overrides import TorchFunctionMode

from torchrl_devicefix.objectives.half_targets import MixesInFloat32
from torchrl_devicefix.objectives.shared_targets import CarriesSharedTrunks
from torchrl_devicefix.objectives.target_buffers import CarriesBuffers
from torchrl_devicefix.objectives.ties import aliases
from torchrl_devicefix.swap import Fix, Upstream, changed_results, fix, is_unmarked

FIX = Fix(
    "losses.updaters",
    "Target updaters go on updating the old tensors after a deep copy, assign=True or the meta device.",
    remedy="They update the tensors that the loss holds now.",
)
_MARK = "updater_selections"


class _AliasesOnMeta(TorchFunctionMode):
    """``is_set_to`` has no meta kernel."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.is_set_to and args[0].is_meta:
            return aliases(*args)
        return func(*args, **(kwargs or {}))


class TargetNetUpdater(CarriesBuffers, CarriesSharedTrunks):
    @fix(FIX)
    def init_(self, upstream: Upstream) -> None:
        if self.initialized:
            _follow(self)
        if any(weight.is_meta for weight in self.loss_module.parameters()):
            with _AliasesOnMeta():
                upstream()
        else:
            upstream()
        _marks(self).append(self._targets)

    @fix(FIX)
    def step(self, upstream: Upstream) -> None:
        if self.initialized:
            _follow(self)
        upstream()


class SoftUpdate(MixesInFloat32, TargetNetUpdater):
    pass


class HardUpdate(stock.HardUpdate, TargetNetUpdater):
    pass


def _marks(updater: Any) -> list[Any]:
    return vars(updater.loss_module).setdefault("_cache", {}).setdefault(_MARK, [])


def _follow(updater: Any) -> None:
    if torch.compiler.is_compiling():  # tensordict caches nothing here, so that only replaced tensors matter
        if not _holds_current_tensors(updater):
            _select_again(updater)
    elif id(updater._targets) not in map(id, _marks(updater)):
        if is_unmarked(FIX) and not _holds_current_tensors(updater):
            changed_results(FIX)
        _select_again(updater)
        updater._sources.lock_()
        _marks(updater).append(updater._targets.lock_())


def _current(updater: Any, key: tuple[str, ...]) -> torch.Tensor:
    return getattr(updater.loss_module, key[0]).get(key[1:])


def _holds_current_tensors(updater: Any) -> bool:
    selections = (updater._sources, updater._targets)
    return all(leaf is _current(updater, key) for selection in selections for key, leaf in selection.items(True, True))


def _select_again(updater: Any) -> None:
    updater._sources, updater._targets = (
        TensorDict({key: _current(updater, key) for key in selection.keys(True, True)})
        for selection in (updater._sources, updater._targets)
    )
