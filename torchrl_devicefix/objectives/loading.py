"""Saving and loading. The work is done in ``_load_from_state_dict``, which a parent module's load reaches too.

That method runs before torch descends into the loss's children. It loads the entries that torch would get wrong
and puts the destination itself in their place, so that torch finds nothing left to do for them.
"""

from __future__ import annotations

import copy
import functools
import warnings
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torchrl.objectives as stock
from torch import nn
from torch.nn.parameter import UninitializedParameter, is_lazy

from torchrl_devicefix.objectives import constants
from torchrl_devicefix.objectives.lazy import fill_waiting_targets, has_lazy_tensors
from torchrl_devicefix.objectives.moving import is_blank, move
from torchrl_devicefix.objectives.parents import ParentLoad, Stage, parent_load, staged
from torchrl_devicefix.objectives.slots import is_tensordict, slots_of
from torchrl_devicefix.objectives.ties import Tie, aliases, find_ties, mended_ties, restore, templates
from torchrl_devicefix.swap import Fix, Upstream, changed_results, fix

FIX = Fix(
    "losses.load",
    "Checkpoints fail to load with shared trunks, with lazy layers or when one side has run; assign=True unties.",
    remedy="They load in every pairing. One that does not fit names its keys.",
)
_ESTIMATOR = "_value_estimator."
_TARGET_ENTROPIES = ("_target_entropy", constants.LATE_TARGET_ENTROPY)


def _state_dict(self: Any, upstream: Upstream, *args: Any, **kwargs: Any) -> Any:
    fill_waiting_targets(self)
    if args or kwargs.get("keep_vars") or not has_lazy_tensors(self):
        return upstream(*args, **kwargs)
    # A lazy tensor cannot be detached. It is saved as it is, as torch's lazy modules do.
    state = upstream(**{**kwargs, "keep_vars": True})
    for key, value in state.items():
        if key.startswith(kwargs.get("prefix", "")) and isinstance(value, torch.Tensor) and not is_lazy(value):
            state[key] = value.detach()
    return state


def _load_state_dict(self: Any, upstream: Upstream, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(state_dict, Mapping):
        return upstream(state_dict, *args, **kwargs)
    _check_fit(self, state_dict, "", args[0] if args else kwargs.get("strict", True), _assigns(*args, **kwargs))
    if not _make_estimator_for(self, state_dict, ""):  # upstream would say so instead of naming the keys
        upstream = functools.partial(nn.Module.load_state_dict, self)
    return upstream(state_dict, *args, **kwargs)


def _assigns(strict: bool = True, assign: bool = False) -> bool:
    return assign


def _check_fit(loss: Any, state: Mapping[str, Any], prefix: str, strict: bool, assign: bool) -> None:
    """Raise what the load would raise, and leave the loss as it was."""
    estimator, entries = loss._value_estimator, {str(key).removeprefix(prefix): value for key, value in state.items()}
    try:
        _make_estimator_for(loss, entries, "")
        if not _plainly_fits(loss, entries, strict):
            _rehearse(loss, state, prefix, strict, assign)
    except Exception:
        loss._value_estimator = estimator
        raise


def _rehearse(loss: nn.Module, state: Mapping[str, Any], prefix: str, strict: bool, assign: bool) -> None:
    """Load into a copy. Hooks may yet make the checkpoint fit, and the loss stays as it was if they do not."""
    try:
        understudy = copy.deepcopy(loss)
    except Exception:  # out of memory, or a part that cannot be copied: the real load will report what is wrong
        return
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        nn.Module.load_state_dict(staged(understudy, prefix), state, strict, assign)


def _decline_misfit(
    loss: Any, parent: ParentLoad, state: dict[str, Any], prefix: str, assign: bool, errors: list[str]
) -> None:
    """If the loss's entries do not fit, report them, and have it load its own state in their place."""
    if isinstance(parent.root, Stage | stock.LossModule):  # a rehearsal, or a load that has had one
        return
    entries: Any = OrderedDict(state)
    entries._metadata = parent.metadata
    try:
        _check_fit(loss, entries, prefix, parent.strict, assign)
    except RuntimeError as error:
        errors.append(str(error).removeprefix(f"Error(s) in loading state_dict for {Stage.__name__}:\n\t"))
        state.clear()
        state.update(loss.state_dict(prefix=prefix, keep_vars=True))


class Loads(stock.LossModule):
    state_dict = fix(FIX)(_state_dict)
    load_state_dict = fix(FIX)(_load_state_dict)

    @fix(FIX)
    def _load_from_state_dict(
        self,
        upstream: Upstream,
        state: dict[str, Any],
        prefix: str,
        metadata: dict[str, Any],
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        assign = metadata.get("assign_to_params_buffers", False)
        parent = parent_load(errors) if prefix else None
        if parent is not None:
            _decline_misfit(self, parent, state, prefix, assign, errors)
        _match_first_use(self, state, prefix)
        _materialise(self, state, prefix)
        mended_ties(self, networks_lead=True)
        fill_waiting_targets(self)
        ties = find_ties(self)
        place = _place_of(ties)
        upstream(state, prefix, metadata, strict, missing, unexpected, errors)  # with the hooks that rename entries
        for tie in ties:
            _load_tie(tie, state, prefix, assign, errors)
        restore(self, ties)
        if assign:
            self._erase_cache()
            _bring_the_rest(self, place)
            if parent is not None:  # a later sibling that holds the same network replaces its tensors again
                parent.afterwards(functools.partial(restore, self, find_ties(self)))
        _fill_templates(self, state, prefix)
        _pass_on(ties, state, prefix, assign, missing)


# These two captured LossModule's methods when their classes were made.
class SACLoads(stock.SACLoss):
    state_dict = fix(FIX)(_state_dict)
    load_state_dict = fix(FIX)(_load_state_dict)


class CrossQLoads(stock.CrossQLoss):
    state_dict = fix(FIX)(_state_dict)
    load_state_dict = fix(FIX)(_load_state_dict)


def _plainly_fits(loss: nn.Module, state: Mapping[str, Any], strict: bool) -> bool:
    """Whether keys and shapes are those of the loss as it is now."""
    try:
        own = loss.state_dict(keep_vars=True)
    except RuntimeError:  # a target entropy that cannot be worked out; upstream's load says so
        return True
    has_estimator = any(str(key).startswith(_ESTIMATOR) for key in state)
    odd = {key for key in own.keys() ^ state.keys() if key != constants.LATE_TARGET_ENTROPY}
    if strict and any(has_estimator or not str(key).startswith(_ESTIMATOR) for key in odd):
        return False
    pairs = [(state[key], value) for key, value in own.items() if key in state]
    if not all(_has_shape_of(entry, value) for entry, value in pairs):
        return False
    return not any(_members_differ(entry) for entry, value in pairs if torch.is_tensor(value) and _is_expanded(value))


def _is_expanded(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and tensor.stride()[:1] == (0,) and tensor.numel() > 0


def _make_estimator_for(loss: Any, state: Mapping[str, Any], prefix: str) -> bool:
    """Make the default value estimator if the checkpoint has one and the loss has none. False if it cannot."""
    if loss._value_estimator is None and any(str(key).startswith(prefix + _ESTIMATOR) for key in state):
        try:
            loss._default_value_estimator()
        except NotImplementedError:
            return False
    return True


def _has_shape_of(entry: Any, tensor: Any) -> bool:
    if not isinstance(tensor, torch.Tensor):
        return True
    return (
        isinstance(entry, torch.Tensor) and not is_lazy(entry) and not is_lazy(tensor) and entry.shape == tensor.shape
    )


def _match_first_use(loss: Any, state: dict[str, Any], prefix: str) -> None:
    """Make what a first forward pass makes if the checkpoint has it, and keep ours if the checkpoint has not."""
    has_estimator = any(key.startswith(prefix + _ESTIMATOR) for key in state)
    _make_estimator_for(loss, state, prefix)
    for name in _TARGET_ENTROPIES:
        entry = state.get(prefix + name)
        if isinstance(entry, torch.Tensor) and name in vars(loss):
            weight = next(loss.parameters(), entry)
            dtype = constants.at_least_single(weight.dtype)
            delattr(loss, name)
            loss.register_buffer(name, entry.new_zeros(entry.shape, device=weight.device, dtype=dtype))
    for slot in slots_of(loss):
        late = slot.path == constants.LATE_TARGET_ENTROPY or (slot.path.startswith(_ESTIMATOR) and not has_estimator)
        if slot.saved and late:
            state.setdefault(prefix + slot.path, slot.get())


def _materialise(loss: nn.Module, state: dict[str, Any], prefix: str) -> None:
    """Give lazy tensors the shapes in the checkpoint."""
    for slot in slots_of(loss):
        tensor, entry = slot.get(), state.get(prefix + slot.path)
        if slot.saved and is_tensordict(slot.owner) and is_lazy(tensor) and _has_values(entry):
            # Not the tensor's own method, which for an ensemble adds the members' dimension once more.
            UninitializedParameter.materialize(tensor, entry.shape)  # type: ignore[union-attr, arg-type]


def _has_values(entry: Any) -> bool:
    return isinstance(entry, torch.Tensor) and not is_lazy(entry)


def _load_tie(tie: Tie, state: dict[str, Any], prefix: str, assign: bool, errors: list[str]) -> None:
    """Load the one value of a tie into its leader."""
    values = []
    for slot, held in tie.held.items():
        key = prefix + slot.path
        if not slot.saved or key not in state or is_lazy(held):
            continue
        entry = state[key]
        if _has_shape_of(entry, held):
            expanded = held.ndim > tie.tensor.ndim
            if expanded and _members_differ(entry):
                errors.append(f"{key} is shared by the whole ensemble, but differs between members in the checkpoint.")
            elif entry is not held:
                values.append(entry[0] if expanded else entry)
        elif is_tensordict(slot.owner):  # it would broadcast the entry, or fail without naming the key
            _report_misfit(key, entry, held, errors)
            state[key] = held
    if values and assign:
        if len(tie.held) > 1:
            changed_results(FIX)
        _assign(tie, values[0])
    elif values and _is_ours_to_copy(tie):
        with torch.no_grad():
            tie.tensor.copy_(values[0])


def _is_ours_to_copy(tie: Tie) -> bool:
    """torch copies the others, and warns if they are on the meta device."""
    saved = [held for slot, held in tie.held.items() if slot.saved]
    return len(saved) > 1 or any(held.ndim > tie.tensor.ndim for held in saved)


def _members_differ(entry: torch.Tensor) -> bool:
    if entry.is_meta or aliases(entry, entry[0]):
        return False
    return not bool(torch.isclose(entry, entry[:1], rtol=0, atol=0, equal_nan=True).all())


def _report_misfit(key: str, entry: Any, held: torch.Tensor, errors: list[str]) -> None:
    if not isinstance(entry, torch.Tensor):
        errors.append(f"{key} must be a tensor, but the checkpoint holds a {type(entry).__name__}.")
    elif is_lazy(entry) or (entry.shape == (0,) and "target_" in key):
        warnings.warn(f"{key} keeps its value: the checkpoint was taken before its lazy layer had one.", stacklevel=2)
    else:
        errors.append(f"size mismatch for {key}: the checkpoint has {entry.shape}, and the loss has {held.shape}.")


def _assign(tie: Tie, value: torch.Tensor) -> None:
    old = tie.tensor
    if not isinstance(old, nn.Parameter):
        value = value.data if isinstance(value, nn.Parameter) else value
    elif isinstance(value, nn.Parameter):
        value.requires_grad_(old.requires_grad)
    elif torch._has_compatible_shallow_copy_type(old, value):  # optimizers and other losses hold this object
        old.grad = None
        old.data, value = value, old
    else:
        value = nn.Parameter(value, old.requires_grad)
    tie.leader.set(value)


def _place_of(ties: list[Tie]) -> tuple[torch.device | None, torch.dtype | None]:
    """The one device and the one floating-point dtype of the saved weights, where there is just one."""
    saved = [tie.leader.get() for tie in ties if tie.saved]
    weights = [tensor for tensor in saved if isinstance(tensor, nn.Parameter)] or saved
    devices = {weight.device for weight in weights}
    dtypes = {weight.dtype for weight in weights if weight.is_floating_point()}
    return devices.pop() if len(devices) == 1 else None, dtypes.pop() if len(dtypes) == 1 else None


def _bring_the_rest(loss: nn.Module, before: tuple[torch.device | None, torch.dtype | None]) -> None:
    """After ``assign=True``, take what no checkpoint holds to where the weights are now."""
    ties = find_ties(loss)
    device, dtype = (new if new != old else None for new, old in zip(_place_of(ties), before, strict=True))
    if device is None and dtype is None:
        return
    loose = [slot for tie in ties for slot in tie.held if constants.is_constant(slot)]
    for slot in loose:
        constants.put(slot, value := constants.value_of(slot), value)
    for own, leaf in templates(loss, ties):
        if own.get().is_meta and not is_lazy(own.get()) and not is_lazy(leaf.get()):
            first, old = leaf.get().data[0].clone(), own.get()
            own.set(nn.Parameter(first, old.requires_grad) if isinstance(old, nn.Parameter) else first)
    loaded = {id(tensor) for tensor in (*loss.parameters(), *loss.buffers())}
    loaded |= {id(tensor) for tie in ties if tie.saved for tensor in tie.held.values()}
    loaded -= {id(slot.get()) for slot in loose}

    def follow(tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) in loaded or tensor.is_meta:
            return tensor
        return tensor.to(device=device, dtype=dtype if tensor.is_floating_point() else None)  # type: ignore[arg-type]

    move(loss, follow, lambda fn: nn.Module._apply(loss, fn))


def _fill_templates(loss: nn.Module, state: dict[str, Any], prefix: str) -> None:
    """Give the network that an ensemble was built from the first member's values, if ``to_empty`` took its own."""
    pairs = [(own.get(), state.get(prefix + leaf.path)) for own, leaf in templates(loss, find_ties(loss))]
    pairs = [(own, entry) for own, entry in pairs if _has_values(own) and not own.is_meta]
    if not any(map(is_blank, (own for own, _ in pairs))):
        return
    for own, entry in pairs:
        fits = _has_values(entry) and entry.ndim and entry.shape[1:] == own.shape and not entry.is_meta  # type: ignore[union-attr]
        if fits and (is_blank(own) or not own.is_floating_point()):
            own.data.copy_(entry.detach()[0])  # type: ignore[union-attr]


def _pass_on(ties: list[Tie], state: dict[str, Any], prefix: str, assign: bool, missing: list[str]) -> None:
    """Replace the entries that are loaded already by their destinations, for the children to find."""
    for tie in ties:
        for slot, held in tie.held.items():
            key = prefix + slot.path
            if not slot.saved:
                continue
            if is_lazy(held) and is_tensordict(slot.owner):
                missing.extend([] if key in state else [key])
                state[key] = np.empty(0, np.float32)  # tensordict asks a tensor for its shape, which this has not
            elif key in state and _has_shape_of(state[key], slot.get()) and (assign or _is_ours_to_copy(tie)):
                state[key] = slot.get()
