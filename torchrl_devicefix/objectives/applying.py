"""``apply`` reaches the networks that a loss or a value estimator keeps out of torch's sight."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torchrl.objectives as stock
from torch import nn
from torch.nn.parameter import is_lazy
from torchrl.objectives.value import ValueEstimatorBase

from torchrl_devicefix.objectives.slots import Slot, functional_networks, functional_pairs, networks_run_by
from torchrl_devicefix.objectives.ties import aliases, has_own_members
from torchrl_devicefix.swap import Fix, Upstream, changed_results, fix

FIX = Fix(
    "losses.apply",
    "loss.apply(fn) reaches no layer of the networks, so make_trainer never resets the noise of noisy layers.",
    remedy="It reaches each layer once, and once more for each member of an ensemble.",
)
Visit = Callable[[nn.Module], object]


@dataclass
class _PassedOn:
    """Tells an inner loss or estimator that its networks have been seen to."""

    fn: Visit

    def __call__(self, module: object) -> None:
        if isinstance(module, nn.Module):  # the apply of a TensorDictParams goes over its tensors
            self.fn(module)


def _apply_to_networks(self: Any, upstream: Upstream, fn: Visit) -> Any:
    if isinstance(fn, _PassedOn):
        return upstream(fn)
    registered = list(self.modules())
    seen = set(registered)
    for network in [network for module in registered for network in networks_run_by(module)]:
        for layer in _children_first(network, seen):
            changed_results(FIX)
            fn(layer)
    for module in registered:
        _apply_to_members(module, fn)
    return upstream(_PassedOn(fn))


class PassesFunctionsOn(stock.LossModule):
    apply = fix(FIX)(_apply_to_networks)


class _EstimatorApply(ValueEstimatorBase):
    apply = fix(FIX)(_apply_to_networks)


def _children_first(module: nn.Module, seen: set[nn.Module]) -> Iterator[nn.Module]:
    if module not in seen:
        seen.add(module)
        for child in module.children():
            yield from _children_first(child, seen)
        yield module


def _apply_to_members(loss: nn.Module, fn: Visit) -> None:
    ensembles = [network for _, network, params in functional_networks(loss) if params.batch_dims]
    for network, pairs in zip(ensembles, functional_pairs(loss, only_ensembles=True), strict=True):
        copied = [(own, leaf) for own, leaf in pairs if not is_lazy(leaf.get()) and has_own_members(own, leaf)]
        owners = {own.owner for own, _ in copied}
        layers = [layer for layer in _children_first(network, set()) if not owners.isdisjoint(layer.modules())]
        for member in range(len(copied[0][1].get()) if layers else 0):
            _visit_member(member, copied, layers, fn)


def _visit_member(member: int, pairs: list[tuple[Slot, Slot]], layers: list[nn.Module], fn: Visit) -> None:
    """Lend the layers one member's rows, and take back what ``fn`` has put in their place."""
    templates = [own.get() for own, _ in pairs]
    trained = [leaf.get().requires_grad for _, leaf in pairs]
    try:
        for own, leaf in pairs:
            stack = leaf.get()
            row = stack.data[member]
            own.set(nn.Parameter(row, stack.requires_grad) if isinstance(stack, nn.Parameter) else row)
        for layer in layers:
            fn(layer)
        for (own, leaf), was_trained in zip(pairs, trained, strict=True):
            result, stack = own.get(), leaf.get()
            if not aliases(result, stack.data[member]):
                with torch.no_grad():
                    stack.data[member].copy_(result)
            if isinstance(stack, nn.Parameter) and result.requires_grad != was_trained:
                stack.requires_grad_(result.requires_grad)
    finally:
        for (own, _), template in zip(pairs, templates, strict=True):
            own.set(template)
