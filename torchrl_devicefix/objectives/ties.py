"""Finding the slots of a loss that hold one tensor, and making them hold one again.

Ties are read off the tensors and the layout of the loss when they are needed. Nothing is recorded on the
instance, so a loss that was built or pickled without the plugin is treated like any other.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from torchrl_devicefix.objectives.slots import Slot, functional_pairs, nodes, slots_of, tensordicts_of


@dataclass(eq=False)
class Tie:
    """Slots over the same memory, with the tensors that they held when the tie was found.

    The first slot leads. Another holds the same object, a detached alias, or an expansion over the members of an
    ensemble.
    """

    held: dict[Slot, torch.Tensor] = field(default_factory=dict)

    @property
    def leader(self) -> Slot:
        return next(iter(self.held))

    @property
    def tensor(self) -> torch.Tensor:
        return next(iter(self.held.values()))

    @property
    def saved(self) -> bool:
        return any(slot.saved for slot in self.held)

    @property
    def registered(self) -> bool:
        return any(slot.registered for slot in self.held)

    def restore(self) -> None:
        """Derive every follower from what the leading slot holds now."""
        if len(self.held) == 1:
            return
        lead = self.leader.get()
        successors = {id(self.tensor): lead}
        for slot, old in self.held.items():
            current = slot.get()
            if id(old) not in successors:
                intact = aliases(current, lead) and not _carries_gradient(old)
                successors[id(old)] = current if intact else derive(lead, old, expanded=old.ndim > self.tensor.ndim)
            if current is not successors[id(old)]:
                slot.set(successors[id(old)])


def derive(lead: torch.Tensor, like: torch.Tensor, expanded: bool) -> torch.Tensor:
    """A view of ``lead`` of the kind that ``like`` is."""
    with torch.inference_mode(False), torch.enable_grad():
        view = lead if _carries_gradient(like) else lead.data
        view = view.expand(like.shape[0], *view.shape) if expanded else view
    return nn.Parameter(view, like.requires_grad) if isinstance(like, nn.Parameter) else view


def _carries_gradient(tensor: torch.Tensor) -> bool:
    """True of the trunk of a list of critics, whose expansion passes gradients on to the one Parameter."""
    return tensor.requires_grad and not isinstance(tensor, nn.Parameter)


def _has_memory(tensor: torch.Tensor) -> bool:
    plain = type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_nested
    return plain and tensor.numel() > 0 and torch._C._has_storage(tensor)


def _memory(tensor: torch.Tensor, skipped_dims: int = 0) -> Hashable:
    if not _has_memory(tensor):
        return id(tensor)
    shape, strides = tuple(tensor.shape)[skipped_dims:], tensor.stride()[skipped_dims:]
    if 1 in shape:
        strides = tuple(stride if size > 1 else 0 for size, stride in zip(shape, strides, strict=True))
    return tensor.untyped_storage()._cdata, tensor.storage_offset(), shape, strides, tensor.dtype


def _repeats(tensor: torch.Tensor) -> bool:
    """Whether the tensor could be the expansion of one with a dimension less."""
    return _has_memory(tensor) and tensor.ndim > 0 and (tensor.shape[0] == 1 or tensor.stride(0) == 0)


def aliases(follower: torch.Tensor, lead: torch.Tensor) -> bool:
    memory = _memory(lead)
    return memory == _memory(follower) or (_repeats(follower) and memory == _memory(follower, 1))


def _rank(holding: tuple[Slot, torch.Tensor]) -> tuple[int, bool, bool, bool]:
    # A network's own slot leads, because it is the one that other losses over the same network see.
    slot, tensor = holding
    return tensor.ndim, not isinstance(tensor, nn.Parameter), not slot.owned, slot.registered


def find_ties(loss: nn.Module) -> list[Tie]:
    """Group the slots of a loss by memory. A tensor that is held once is a tie of one slot."""
    ties: dict[Hashable, Tie] = {}
    tie_of: dict[int, Tie] = {}
    for slot, tensor in sorted(((slot, slot.get()) for slot in slots_of(loss)), key=_rank):
        if id(tensor) not in tie_of:
            expands = _repeats(tensor) and _memory(tensor, 1) in ties
            tie_of[id(tensor)] = ties.setdefault(_memory(tensor, int(expands)), Tie())
        tie_of[id(tensor)].held[slot] = tensor
    return [tie for tie in ties.values() if any(slot.owned for slot in tie.held)]


def by_tensor(ties: list[Tie]) -> dict[int, Tie]:
    return {id(tensor): tie for tie in ties for tensor in tie.held.values()}


def restore(loss: nn.Module, ties: list[Tie]) -> None:
    """Restore each tie, and drop what was computed from the tensors that the slots held before."""
    for tie in ties:
        tie.restore()
    vars(loss)["_cache"] = {}
    for tensordict in tensordicts_of([slot for tie in ties for slot in tie.held]):
        for node in nodes(tensordict):
            node._erase_cache()
        if tensordict.device is not None and not tensordict._check_device(raise_exception=False):
            tensordict.auto_device_()


def mended_ties(loss: nn.Module, networks_lead: bool = False) -> list[Tie]:
    """Tie each network to its ``<name>_params`` again where the two came apart, and return all ties.

    That happens when a network is moved by itself, or by another loss that shares it.

    Args:
        loss: The loss.
        networks_lead: Prefer a network's buffers to the loss's, which keeps other losses over it tied.
    """
    ties = find_ties(loss)
    tie_of = by_tensor(ties)
    mended = False
    for lead, stale, expanded in _broken_pairs(loss, networks_lead):
        source, old = lead.get(), stale.get()
        both_parameters = isinstance(source, nn.Parameter) and isinstance(old, nn.Parameter)
        new = source if both_parameters else derive(source, old, expanded)
        stale.set(new)
        if tie := tie_of.get(id(old)):
            _hand_over(tie, old, new)
        mended = True
    if mended:
        restore(loss, ties := find_ties(loss))
    return ties


def broken_ties(loss: nn.Module) -> list[tuple[str, str]]:
    """The attribute paths of each pair of tensors that ``mended_ties`` would tie again. Nothing is changed."""
    return [(lead.path, stale.path) for lead, stale, _ in _broken_pairs(loss, networks_lead=False)]


def _hand_over(tie: Tie, old: torch.Tensor, new: torch.Tensor) -> None:
    """Let the other holders of a replaced tensor follow its successor."""
    for slot, held in tie.held.items():
        if slot.get() is not held:
            continue
        if held is old:
            slot.set(new)
        elif not isinstance(held, nn.Parameter) and not _carries_gradient(held) and held.ndim >= old.ndim:
            slot.set(derive(new, held, expanded=held.ndim > old.ndim))


def templates(loss: nn.Module, ties: list[Tie]) -> list[tuple[Slot, Slot]]:
    """The slots that only lent their shape to an ensemble and are in no checkpoint, each with the members' slot."""
    pairs = [pair for pairs in functional_pairs(loss, only_ensembles=True) for pair in pairs]
    registered = by_tensor([tie for tie in ties if tie.registered]) if pairs else {}
    return [(own, leaf) for own, leaf in pairs if has_own_members(own, leaf) and id(own.get()) not in registered]


def has_own_members(own: Slot, leaf: Slot) -> bool:
    """Whether each member of an ensemble has a copy of the network's tensor."""
    if leaf.owner.batch_dims == 0:
        return False
    tensor = leaf.get()
    if isinstance(own.get(), nn.Parameter):
        return isinstance(tensor, nn.Parameter)
    return not (_repeats(tensor) and tensor.shape[0] > 1)


def _broken_pairs(loss: nn.Module, networks_lead: bool) -> Iterator[tuple[Slot, Slot, bool]]:
    """The leading and the stale slot of each pair that came apart, and whether the stale one is an expansion."""
    settled: set[Hashable] = set()  # a shared trunk belongs to the first network that has it
    for pairs in functional_pairs(loss):
        weights = [own.get() for own, _ in pairs if isinstance(own.get(), nn.Parameter)]
        broken = [(own, leaf) for own, leaf in pairs if _came_apart(own, leaf)]
        if any(not _is_view(own, leaf) and _were_set_apart(own.get(), leaf.get()) for own, leaf in broken):
            continue
        for own, leaf in broken:
            ours, theirs = own.get(), leaf.get()
            has_values = not ours.is_meta or theirs.is_meta
            if _is_view(own, leaf):
                if has_values:
                    yield own, leaf, leaf.owner.batch_dims > 0
            elif has_values and (networks_lead or (id(own.owner), own.key) in settled):
                yield own, leaf, False
            else:
                yield (own, leaf, False) if _network_leads(ours, theirs, weights) else (leaf, own, False)
        settled.update((id(own.owner), own.key) for own, _ in pairs)


def _came_apart(own: Slot, leaf: Slot) -> bool:
    ours, theirs = own.get(), leaf.get()
    if theirs is ours or has_own_members(own, leaf) or is_lazy(ours) or is_lazy(theirs):
        return False
    return isinstance(theirs, nn.Parameter) or not aliases(theirs, ours)


def _is_view(own: Slot, leaf: Slot) -> bool:
    """Whether the loss only ever had a view of the network's tensor here, as of a trunk that another trains."""
    detached = isinstance(own.get(), nn.Parameter) and not isinstance(leaf.get(), nn.Parameter)
    return detached or leaf.owner.batch_dims > 0


def _place(tensor: torch.Tensor) -> tuple[torch.device, torch.dtype]:
    return tensor.device, tensor.dtype


def _were_set_apart(ours: torch.Tensor, theirs: torch.Tensor) -> bool:
    """No move explains two tensors of another kind or shape, or two Parameters in one place with other values."""
    if isinstance(ours, nn.Parameter) != isinstance(theirs, nn.Parameter) or ours.shape != theirs.shape:
        return True
    comparable = isinstance(ours, nn.Parameter) and _place(ours) == _place(theirs) and not ours.is_meta
    return comparable and not aliases(theirs, ours) and not torch.equal(ours, theirs)


def _network_leads(ours: torch.Tensor, theirs: torch.Tensor, weights: list[torch.Tensor]) -> bool:
    """The side that has values leads, and then the side that moved along with the weights."""
    if _place(ours) == _place(theirs):  # the buffers that the loss trained with are the ones that it saves
        return isinstance(ours, nn.Parameter)
    weight = weights[0] if weights else ours

    def standing(tensor: torch.Tensor) -> tuple[bool, bool, bool]:
        return not tensor.is_meta, tensor.device == weight.device, tensor.dtype == weight.dtype

    return standing(ours) >= standing(theirs)
