"""Deep copies and pickles that keep the ties of a loss inside the copy."""

from __future__ import annotations

import copy
import operator
import pickle
from collections.abc import Callable
from types import FunctionType
from typing import Any

import cloudpickle
import torch
import torchrl.objectives as stock
from torch import nn
from torch.nn.parameter import is_lazy

from torchrl_devicefix.objectives.closures import copy_closure, is_local_function, map_functions, vmap_recipe
from torchrl_devicefix.objectives.lazy import copy_lazy, placeholder
from torchrl_devicefix.objectives.slots import entries, is_tensordict, nodes, parts, slots_of, tensordicts_of
from torchrl_devicefix.objectives.ties import derive, find_ties, mended_ties, restore
from torchrl_devicefix.swap import Fix, Upstream, adds, changed_results, fix

FIX = Fix(
    "losses.copy",
    "A deep copy of a loss is untied from its own networks, and losses with an ensemble cannot be pickled.",
    remedy="Copies and pickles keep all their ties, and none to the original.",
)


class Copies(stock.LossModule):
    @adds(FIX)
    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        twin = memo[id(self)] = _blank(self)
        _copy_tensors(self, memo)
        state = _without_caches(self.__getstate__())
        own = {id(module) for _, module, _ in parts(self)} | {id(slot.get()) for slot in slots_of(self)}
        for value in vars(self).values():
            map_functions(value, lambda function: copy_closure(function, own, memo))  # deepcopy finds them in memo
        twin.__setstate__(copy.deepcopy(state, memo))
        changed_results(FIX)
        return twin

    @adds(FIX)
    def __copy__(self) -> Any:
        # copy.copy would otherwise use __reduce_ex__, whose result only pickle can read.
        return _shallow_copy(self)

    @fix(FIX)
    def __reduce_ex__(self, upstream: Upstream, protocol: Any) -> Any:
        reduced = upstream(protocol)
        if isinstance(reduced, str) or len(reduced) < 3 or not isinstance(reduced[2], dict) or any(reduced[3:]):
            return reduced
        # Pickle runs the steps as it reads them, and then gives their results to a state setter that does nothing.
        return *reduced[:2], _steps_to_rebuild(self, _without_caches(reduced[2])), None, None, operator.is_

    @fix(FIX)
    def __setstate__(self, upstream: Upstream, state: Any) -> None:
        upstream(state)
        if "_modules" in vars(self):
            restore(self, mended_ties(self))


def _blank(like: Any) -> Any:
    return like.__class__.__new__(like.__class__)


def _shallow_copy(loss: Any) -> Any:
    twin = _blank(loss)
    twin.__setstate__(loss.__getstate__())
    return twin


def _without_caches(state: Any) -> Any:
    """Caches hold detached aliases, whose copies would go stale at the first optimizer step."""
    return {name: value for name, value in state.items() if name != "_cache"} if isinstance(state, dict) else state


def _copy_tensors(loss: nn.Module, memo: dict[int, Any]) -> None:
    """Put tied copies of the loss's tensors and tensordicts in ``memo``. Left alone, a tensordict clones its own."""
    tensordicts = [node for root in tensordicts_of(slots_of(loss)) for node in nodes(root)]
    for node in reversed(tensordicts):  # a network that was copied before the loss has made its choice
        if is_tensordict(memo.get(id(node))):
            for name, entry in entries(node).items():
                memo.setdefault(id(entry), entries(memo[id(node)])[name])
    for tie in find_ties(loss):
        lead = copy_lazy(tie.tensor, memo) if is_lazy(tie.tensor) else copy.deepcopy(tie.tensor, memo)
        for tensor in tie.held.values():
            if id(tensor) not in memo:
                memo[id(tensor)] = derive(lead, tensor, expanded=tensor.ndim > lead.ndim)
    for node in tensordicts:
        if id(node) not in memo:
            memo[id(node)] = twin = _blank(node)
            twin.__setstate__(copy.deepcopy(node.__getstate__(), memo))


class _Call:
    """Unpickles as the result of a call. It leaves no trace of this module in the pickle."""

    def __init__(self, function: Callable[..., object], *args: object) -> None:
        self._reduced = function, args

    def __reduce__(self) -> Any:
        return self._reduced


def _steps_to_rebuild(loss: Any, state: dict[str, Any]) -> list[_Call]:
    """Calls into the standard library, torch and torchrl only, so that the pickle loads without the plugin."""
    others = {name for name, value in state.items() if is_local_function(value) and not vmap_recipe(value)}
    remade = _made_by_make_vmap(loss) & others if others else set()
    state = {name: map_functions(value, _by_recipe) for name, value in state.items() if name not in remade}
    if hooks := state.get("_load_state_dict_pre_hooks"):
        state["_load_state_dict_pre_hooks"] = type(hooks)((key, _picklable(hook)) for key, hook in hooks.items())
    steps = [_Call(operator.methodcaller("__setstate__", state), loss)]
    if remade:
        steps.append(_Call(operator.methodcaller("_make_vmap"), loss))
    return _steps_to_tie(loss) + steps


def _by_recipe(function: FunctionType) -> object:
    recipe = vmap_recipe(function)
    return function if recipe is None else _Call(recipe)


def _steps_to_tie(loss: nn.Module) -> list[_Call]:
    """``pickle`` gives each tensor a storage of its own, and a lazy tensor forgets its device and its members."""
    steps = []
    for tie in find_ties(loss):
        if is_lazy(tie.tensor):
            remembered = {**vars(tie.tensor), **({} if tie.tensor.is_meta else {"data": placeholder(tie.tensor)})}
            if not isinstance(tie.tensor, nn.Parameter):  # torch pickles a lazy buffer as a lazy parameter
                remembered["__class__"] = type(tie.tensor)
            steps += [_Call(setattr, tie.tensor, name, value) for name, value in remembered.items()]
        for tensor in {id(tensor): tensor for tensor in tie.held.values() if tensor is not tie.tensor}.values():
            view = _Call(torch.broadcast_to, _Call(getattr, tie.tensor, "data"), tuple(tensor.shape))
            steps.append(_Call(setattr, tensor, "data", view))
    return steps


def _made_by_make_vmap(loss: Any) -> set[str]:
    probe = _shallow_copy(loss)
    try:
        probe._make_vmap()
    except NotImplementedError:
        return set()
    return {name for name, value in vars(probe).items() if value is not vars(loss).get(name)}


def _picklable(wrapped_hook: Any) -> Any:
    """IQLLoss with one critic registers a local function as a hook."""
    hook = getattr(wrapped_hook, "hook", None)
    if not is_local_function(hook) or hook.__closure__ or not hook.__module__.startswith("torchrl."):  # type: ignore[union-attr]
        return wrapped_hook
    wrapped_hook = copy.copy(wrapped_hook)
    wrapped_hook.hook = _Call(pickle.loads, cloudpickle.dumps(hook))
    return wrapped_hook
