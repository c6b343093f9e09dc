"""A buffer that a network reassigns is replaced wherever a loss holds it, as if it had been changed in place.

The old tensor is never written to, since the network or a backward pass may still read it. torch's hook tells of each
assignment. One inside ``with params.to_module(network)`` is undone when that block ends, and is made again then.
"""

from __future__ import annotations

import threading
import weakref
from collections import defaultdict
from typing import Any

import torch
from tensordict import _contextlib
from torch import nn
from torch._C import _functorch
from torch.compiler import is_dynamo_compiling
from torch.nn.parameter import is_lazy
from torch.utils.weak import WeakIdKeyDictionary

from torchrl_devicefix.objectives import graph_breaks
from torchrl_devicefix.objectives.registry import children_of, losses_over, may_be_in_a_loss, watch_losses
from torchrl_devicefix.objectives.slots import Slot, is_tensordict, slots_of
from torchrl_devicefix.objectives.ties import Tie, aliases, restore
from torchrl_devicefix.objectives.torch_hooks import GlobalHook
from torchrl_devicefix.swap import Fix, changed_results
from torchrl_devicefix.swap.overrides import Override, overrides_of

FIX = Fix(
    "losses.reassigned_buffers",
    "A buffer that a network reassigns comes apart from the one that its loss trains with and saves.",
    remedy="The network and the loss both hold the new one.",
)


class _Buffers:
    """Where one loss holds the buffers of its networks, by their last name."""

    def __init__(self, loss: nn.Module) -> None:
        self.children = children_of(loss)
        self.slots: dict[str, list[Slot]] = defaultdict(list)
        for slot in slots_of(loss):
            if slot.owned and slot.owner is not loss and not isinstance(slot.get(), nn.Parameter):
                self.slots[slot.key[-1]].append(slot)
        # The memory that each slot held earlier, which a call that was under way may still present.
        self.retired: dict[Slot, weakref.WeakSet[Any]] = {}


class _Thread(threading.local):
    def __init__(self) -> None:
        self.changed: weakref.WeakSet[_Buffers] = weakref.WeakSet()


_buffers_of, _thread = WeakIdKeyDictionary(), _Thread()


def _leave_module(swap: Any, args: Any, kwargs: Any, out: Any) -> Any:
    if is_dynamo_compiling() and graph_breaks.is_due_after(args[0] if args else kwargs["module"]):
        return _leave_outside_the_graph(swap, args, kwargs, out)
    result = _contextlib._reverse_to_module(swap, args, kwargs, out)
    if not torch.compiler.is_compiling() and _thread.changed:
        for buffers in list(_thread.changed):
            _hand_back(buffers)
    return result


class _EndOfBlock(Override):
    """Takes the place of tensordict's entry in its table, so that no other kind of block pays for it."""

    def switch(self, live: bool) -> None:
        if live != self.live:
            _contextlib.LAST_OP_MAPS["to_module"] = self.body if live else getattr(self.target, self.name)
        self.live = live


def _on_assignment(module: nn.Module, name: str, new: torch.Tensor | None) -> torch.Tensor | None:
    if is_dynamo_compiling():
        return _follow_outside_the_graph(module, name, new) if graph_breaks.is_due_at(module, name, new) else None
    return _follow(module, name, new) if may_be_in_a_loss(module) and not torch.compiler.is_compiling() else None


def _follow(module: nn.Module, name: str, new: torch.Tensor | None) -> torch.Tensor | None:
    old = module._buffers.get(name)
    if old is None or new is None or new is old or is_lazy(old) or is_lazy(new):
        return None
    was_for_inference = None
    for loss in losses_over(module):
        buffers = _buffers_of.get(loss)
        if buffers is None or buffers.children != children_of(loss):
            buffers = _buffers_of[loss] = _Buffers(loss)
        slots = buffers.slots.get(name, ())
        if not any(slot.owner is module for slot in slots):
            continue
        with torch.inference_mode(False), torch.no_grad():
            if new.is_inference():  # no backward pass could use it
                was_for_inference = new = new.clone()
            successors = {slot: value for slot in slots if (value := _successor(buffers, slot, old, new)) is not None}
        if successors:
            _replace(loss, buffers, successors)
    return was_for_inference


_follow_outside_the_graph = torch.compiler.disable(_follow)
_leave_outside_the_graph = torch.compiler.disable(_leave_module)


def _successor(buffers: _Buffers, slot: Slot, old: torch.Tensor, new: torch.Tensor) -> torch.Tensor | None:
    """What ``slot`` is to hold now that ``new`` takes the place of ``old``. ``None`` if it is not concerned."""
    held = slot.get()
    if held is None or is_lazy(held) or _functorch.is_batchedtensor(held):
        return None
    if _functorch.is_batchedtensor(old):  # an ensemble, whose members run at once
        if not aliases(held, members := _unbatched(old)):
            return None
        new = _unbatched(new) if _functorch.is_batchedtensor(new) else new.expand(len(members), *new.shape)
        return None if _functorch.is_functorch_wrapped_tensor(new) else new.detach().clone()
    if _functorch.is_functorch_wrapped_tensor(new) or _storage(old) is None:
        return None
    if aliases(held, old):
        return new.detach().expand(len(held), *new.shape) if held.ndim > old.ndim else new.detach()
    is_ours = _storage(old) is _storage(held) or _storage(old) in buffers.retired.get(slot, ())
    if is_ours and held.ndim and held.shape[1:] == old.shape == new.shape and held.is_contiguous():
        members = held.clone()  # an ensemble, whose members run in turn
        members[old.storage_offset() // old.numel()] = new
        return members
    return None


def _unbatched(tensor: torch.Tensor) -> torch.Tensor:
    return _functorch.get_unwrapped(tensor).movedim(_functorch.maybe_get_bdim(tensor), 0)


def _storage(tensor: torch.Tensor | None) -> Any:
    has_one = tensor is not None and not is_lazy(tensor) and tensor.numel() and torch._C._has_storage(tensor)
    return tensor.untyped_storage() if has_one else None  # type: ignore[union-attr]


def _replace(loss: nn.Module, buffers: _Buffers, successors: dict[Slot, torch.Tensor]) -> None:
    for slot, new in successors.items():
        if is_tensordict(slot.owner) and (storage := _storage(slot.get())) is not None:
            retired = buffers.retired.setdefault(slot, weakref.WeakSet())
            retired.add(storage)
            if _storage(new) is not None:
                retired.discard(_storage(new))
        slot.set(new)
    restore(loss, [Tie({slot: new}) for slot, new in successors.items()])
    changed_results(FIX)
    _thread.changed.add(buffers)


def _hand_back(buffers: _Buffers) -> None:
    """Give the current tensor to each network that has just got a retired one back."""
    for leaf, retired in list(buffers.retired.items()):
        for own in buffers.slots[leaf.key[-1]] if retired else ():
            if not is_tensordict(own.owner) and _storage(own.get()) in retired and own.get().ndim == leaf.get().ndim:
                own.set(leaf.get())


watch_losses(FIX, graph_breaks.note_buffers)
GlobalHook(FIX, nn.modules.module, "register_module_buffer_registration_hook", _on_assignment)
overrides_of[FIX.name].append(_EndOfBlock(_contextlib, "_reverse_to_module", _leave_module))
