"""Moves and casts. ``to``, ``cuda``, ``double``, ``to_empty`` and a parent module's all come through ``_apply``."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torchrl.objectives as stock
from torch import nn
from torch.nn.parameter import is_lazy
from torchrl.envs import EnvBase

from torchrl_devicefix.devices.backends import CPU
from torchrl_devicefix.devices.envs import move_env
from torchrl_devicefix.objectives.constants import constants_kept
from torchrl_devicefix.objectives.lazy import move_lazy
from torchrl_devicefix.objectives.slots import hidden_networks, parts
from torchrl_devicefix.objectives.ties import Tie, by_tensor, mended_ties, restore, templates
from torchrl_devicefix.swap import Fix, Upstream, changed_results, fix, is_unmarked

FIX = Fix(
    "losses.move",
    "Moving or casting a loss unties shared trunks and leaves its networks' buffers and specs behind.",
    remedy="Networks, shared trunks, buffers and caches move with the loss and stay tied to it.",
)
Convert = Callable[[torch.Tensor], torch.Tensor]


class MovesWhole(stock.LossModule):
    @fix(FIX)
    def _apply(self, upstream: Upstream, fn: Convert, recurse: bool = True) -> Any:
        if recurse:
            move(self, fn, upstream)
        else:  # upstream lacks the argument, which to_empty always passes
            self._erase_cache()
            nn.Module._apply(self, fn, recurse=False)
        return self


def move(loss: nn.Module, fn: Convert, move_registered: Callable[[Convert], object]) -> None:
    """Apply ``fn`` once to each tensor of the loss and of its networks, and keep the ties between them."""
    ties = mended_ties(loss)
    unused = templates(loss, ties)
    conversion = _Conversion(fn, ties, {id(own.get()) for own, _ in unused})
    try:
        with constants_kept(slot for tie in ties if len(tie.held) == 1 or not tie.saved for slot in tie.held):
            move_registered(conversion.registered)
            for _, module, registered in parts(loss):
                for _, network in hidden_networks(module) if registered else ():
                    network._apply(conversion.hidden)
    finally:
        restore(loss, ties)
    if is_unmarked(FIX) and conversion.has_replaced_a_shared_tensor():
        changed_results(FIX)
    if conversion.leaves_empty:
        for tensor in (own.get() for own, _ in unused):
            if not is_lazy(tensor) and tensor.is_floating_point():
                tensor.data.fill_(torch.nan)  # no checkpoint of the loss holds it; see is_blank
    for _, module, _ in parts(loss):
        if isinstance(module, EnvBase):
            move_env(module, fn)


class _Conversion:
    """``fn``, made to convert each tie once, however many modules present its tensors."""

    def __init__(self, fn: Convert, ties: list[Tie], unused: set[int]) -> None:
        self._fn, self._tie_of, self._unused = fn, by_tensor(ties), unused
        self._results: dict[Tie, torch.Tensor] = {}
        self._made: dict[int, torch.Tensor] = {}

    @functools.cached_property
    def leaves_empty(self) -> bool:
        """Whether ``fn`` allocates without copying, as ``to_empty`` does. Nothing else gets off the meta device."""
        try:
            return not self._fn(torch.empty(1, device="meta")).is_meta
        except RuntimeError:
            return False

    def has_replaced_a_shared_tensor(self) -> bool:
        replaced = (tie for tie, result in self._results.items() if result is not tie.tensor)
        return any(len({id(held) for slot, held in tie.held.items() if slot.saved}) > 1 for tie in replaced)

    def registered(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._convert(tensor, self._fn)

    def hidden(self, tensor: torch.Tensor) -> torch.Tensor:
        tie = self._tie_of.get(id(tensor))
        if tie is None or tie.registered:
            return self._convert(tensor, self._fn)
        if tensor.is_meta:  # a stateless copy, which has nothing to take to a device
            return self._convert(tensor, self._cast_on_meta)
        return self._convert(tensor, self._fn if id(tensor) in self._unused else self._with_values)

    def _convert(self, tensor: torch.Tensor, fn: Convert) -> torch.Tensor:
        if id(tensor) in self._made:
            return tensor
        if is_lazy(tensor):
            move_lazy(tensor, fn)
            return tensor
        tie = self._tie_of.get(id(tensor))
        if tie is None:
            return fn(tensor)
        if tie not in self._results:
            result = self._results[tie] = fn(tie.tensor)
            if result is not tie.tensor:
                self._made[id(result)] = result
        result = self._results[tie]
        if tensor is tie.tensor:
            return result
        if result is tie.tensor:
            return tensor
        alias = result.data.expand(tensor.shape) if tensor.ndim > result.ndim else result.data
        return self._made.setdefault(id(alias), alias)

    def _cast_on_meta(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.leaves_empty:
            return self._fn(tensor)
        return tensor.to(self._fn(torch.empty(0, dtype=tensor.dtype, device=CPU)).dtype)

    def _with_values(self, tensor: torch.Tensor) -> torch.Tensor:
        """For a network that the loss only borrows: its checkpoint could not bring the values back."""
        result = self._fn(tensor)
        if result.is_meta:
            return tensor
        return result.copy_(tensor) if self.leaves_empty else result


def is_blank(tensor: torch.Tensor) -> bool:
    """Whether a tensor of an ensemble's template has had no values since ``to_empty``."""
    return tensor.is_floating_point() and tensor.numel() > 0 and bool(tensor.isnan().all())
