"""Whether a loss trains what it holds: its gradients reach the right weights, and its targets follow them."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterable, Iterator

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torchrl import objectives
from torchrl.modules import NoisyLinear

from torchrl_devicefix.objectives.slots import Slot, functional_pairs, slots_of
from torchrl_devicefix.objectives.ties import by_tensor, find_ties
from torchrl_devicefix.testing.loss_trial import Trial, losses_in

# What torchrl's losses hold without training all of it in `forward`.
_NOT_ALL_TRAINED = {
    objectives.DreamerActorLoss: "model_based_env",  # the model loss trains it
    objectives.DreamerV3ActorLoss: "model_based_env",
    objectives.DreamerV3ModelLoss: "world_model",  # only the heads that the loss has a term for
    objectives.WorldModelLoss: "world_model",
    objectives.TdMpc2Loss: "policy_prior",  # it has an update of its own
}


def gradient_faults(trial: Trial, untrained: Iterable[str] = ()) -> list[str]:
    """Run one backward pass. Meant to train is each of ``loss.parameters()``, unless it is frozen or ``untrained``."""
    losses = losses_in(trial.loss)
    slots = [slot for prefix, loss in losses for slot in slots_of(loss, prefix) if slot.owned]
    weights = {id(slot.get()): slot.path for slot in reversed(slots) if isinstance(slot.get(), nn.Parameter)}
    meant = {id(weight) for weight in trial.loss.parameters() if weight.requires_grad}
    pairs = [pair for _, loss in losses for pairs in functional_pairs(loss) for pair in pairs]
    frozen = {id(slot.get()) for slot in slots if not slot.get().requires_grad}
    frozen |= {id(leaf.get()) for own, leaf in pairs if id(own.get()) in frozen}  # an ensemble's copies of them
    held_out = _under(slots, untrained)
    known = [at + name for at, loss in losses for kind, name in _NOT_ALL_TRAINED.items() if isinstance(loss, kind)]
    excused = held_out | {id(slot.get()) for slot in slots if slot.path.startswith(tuple(f"{at}." for at in known))}
    trial.backward()
    faults = []
    for weight in {id(slot.get()): slot.get() for slot in slots if id(slot.get()) in weights}.values():
        path = weights[id(weight)]
        if id(weight) in frozen:
            if weight.requires_grad:
                faults.append(f"{path} was frozen, and now trains")
        elif weight.grad is None:
            if id(weight) in meant and id(weight) not in excused:
                faults.append(f"{path} gets no gradient; if it is not meant to train, name it in untrained=")
        elif id(weight) in held_out:
            faults.append(f"{path} gets a gradient, but is named in untrained=")
        elif id(weight) not in meant:
            faults.append(f"{path} gets a gradient, but is not among the loss's parameters")
    return faults


def _under(slots: list[Slot], paths: Iterable[str]) -> set[int]:
    found: set[int] = set()
    for path in paths:
        if not (inside := {id(slot.get()) for slot in slots if f"{slot.path}.".startswith(f"{path}.")}):
            raise ValueError(f"untrained names {path!r}, but the loss has no weight at or under that path.")
        found |= inside
    return found


def target_faults(trial: Trial) -> list[str]:
    """Shift every source, and run the updaters until a thousandth of the shift should be left."""
    trial.update()
    faults = []
    for updater in trial.updaters:
        loss = updater.loss_module
        prefix = next(prefix for prefix, inner in losses_in(trial.loss) if inner is loss)
        pairs = list(_sources_and_targets(loss, prefix))
        tie_of = by_tensor(find_ties(loss))
        for tie in {tie_of[id(source.get())] for source, _ in pairs}:
            if tie.tensor.dtype != torch.bool and tie.tensor.layout == torch.strided:
                tie.tensor.data.add_(1)
        allowed = [0.02 * min(_gap(source, target), sys.float_info.max) for source, target in pairs]
        for _ in range(math.ceil(math.log(1e-3, updater.eps))):
            updater.step()
        faults += [
            f"{target.path} does not follow {source.path}: it stays {_gap(source, target):.2g} away"
            for (source, target), most in zip(pairs, allowed, strict=True)
            if _gap(source, target) > most
        ]
    return faults


def _sources_and_targets(loss: nn.Module, prefix: str) -> Iterator[tuple[Slot, Slot]]:
    """A target has noise of its own."""
    pairs = (pair for pairs in functional_pairs(loss) for pair in pairs)
    noise = {
        leaf.path for own, leaf in pairs if isinstance(own.owner, NoisyLinear) and own.key[0] in own.owner._buffers
    }
    slots = {slot.path.removeprefix(prefix): slot for slot in slots_of(loss, prefix) if slot.registered}
    for path, source in slots.items():
        has_target = f"target_{path}" in slots and path.partition(".")[0].endswith("_params")
        if has_target and path not in noise and not is_lazy(source.get()):
            yield source, slots[f"target_{path}"]


def _gap(source: Slot, target: Slot) -> float:
    ours, theirs = (slot.get().detach().to_dense().cpu().double() for slot in (source, target))
    is_same = torch.isclose(ours, theirs, rtol=0, atol=0, equal_nan=True)
    gaps = (ours - theirs).abs().masked_fill(is_same, 0).nan_to_num(math.inf, math.inf)
    return float(gaps.sum() / max(gaps.numel(), 1))
