"""``with params.to_module(network)`` lists what it exchanges, and its end goes through that list.

The targets are tensordict's, since every loss calls them directly. Nothing is kept from one call to the next.
"""

from __future__ import annotations

import weakref
from typing import Any

from tensordict import TensorDict, TensorDictBase, TensorDictParams
from tensordict._base import convert
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn.modules.module import _global_parameter_registration_hooks as _hooks

from torchrl_devicefix.objectives.plain import NO_BATCH, assembled
from torchrl_devicefix.swap import Fix, StandIn, Upstream, fix_function

FIX = Fix(
    "losses.fast_swap",
    "Putting parameters into a network and taking them out again walks through it three times.",
    remedy="It takes one walk.",
    not_needed="swap.needs:older_tensordict",
)
StandIn(FIX, TensorDict, "_to_module")
_WALK = convert._Conversion._to_module
StandIn(FIX, convert._Conversion, wraps=("to_module",))
StandIn(FIX, convert, "_swap_into_module", "_set_tensor_dict", "_replaced_entries", wraps=("_restore_module",))


class _Exchanges(dict[str, Any]):
    """The options of the call, which tensordict hands to the end of the block, with what the call has done."""

    # A name, the module's tables for it before and now, the old and the new tensor, and the two tensordicts' entries.
    tensors: list[tuple[Any, ...]]
    # A table, a name, and the child or the nested tensordict that was found there.
    links: list[tuple[Any, str, Any]]


@fix_function(FIX, "to_module", TensorDictBase)
def _to_module(self: Any, upstream: Upstream, *args: Any, **kwargs: Any) -> Any:
    if is_compiling() or _hooks or len(args) != 1:
        return upstream(*args, **kwargs)
    params = self._param_td if type(self) is TensorDictParams else self
    preserves = kwargs.get("preserve_module_state", True)
    is_usual = len(kwargs) == ("preserve_module_state" in kwargs) and type(preserves) is bool
    if not is_usual or type(params) is not TensorDict or not isinstance(args[0], nn.Module):
        return upstream(*args, **kwargs)
    done = _Exchanges(kwargs)
    done.tensors, done.links = [], []
    if TensorDict._to_module is not _WALK or (former := _plan(params, args[0], preserves, done, set())) is None:
        return upstream(*args, **kwargs)
    for name, before, now, _, new, _, _ in done.tensors:
        del before[name]
        now[name] = new
    former._last_op = "to_module", (args, done, weakref.ref(self))
    return former


def _plan(params: Any, module: Any, preserves: bool, done: _Exchanges, met: set[int]) -> Any:
    """The tensordict of what the module holds now. ``None`` if a tensor needs wrapping or a module is unusual."""
    if id(module) in met or TensorDictBase in type(module).__mro__:
        return None
    met.add(id(module))
    held: dict[str, Any] = {}
    attributes, entries = vars(module), params._tensordict
    weights, buffers, children = attributes["_parameters"], attributes["_buffers"], attributes["_modules"]
    for name, new in entries.items():
        kind = type(new)
        if kind is TensorDict or kind is TensorDictParams:
            child, nested = children.get(name), new if kind is TensorDict else new._param_td
            if child is None or type(nested) is not TensorDict:
                return None
            if (old := _plan(nested, child, preserves, done, met)) is None:
                return None
            done.links += (children, name, child), (entries, name, new), (held, name, old)
            held[name] = old
            continue
        if type(module).__setattr__ is not nn.Module.__setattr__:
            return None
        old = weights.get(name)
        if type(old) is nn.Parameter:
            if kind is nn.Parameter and (not preserves or new.requires_grad == old.requires_grad):
                before, now = weights, weights
            elif kind is Tensor and not preserves and not hasattr(new, "_is_param"):
                before, now = weights, attributes
            else:
                return None
        elif kind is Tensor and name not in weights and type(old := buffers.get(name)) is Tensor:
            if hasattr(new, "_is_param") or hasattr(old, "_is_param"):
                return None
            before, now = buffers, buffers
        else:
            return None
        done.tensors.append((name, before, now, old, new, entries, held))
        held[name] = old
    return assembled(held, NO_BATCH)


@fix_function(FIX, "_restore_module", convert)
def _restore(upstream: Upstream, swap: Any, args: Any, kwargs: Any, out: Any) -> Any:
    if type(kwargs) is not _Exchanges or _hooks or not _is_untouched(kwargs):
        return upstream(swap, args, kwargs, out)
    for name, before, now, old, _, _, _ in kwargs.tensors:
        del now[name]
        before[name] = old
    return out


def _is_untouched(done: _Exchanges) -> bool:
    """Otherwise upstream writes what the block has assigned back to the tensordict."""
    for name, before, now, old, new, entries, held in done.tensors:
        if now.get(name) is not new or entries.get(name) is not new or held.get(name) is not old:
            return False
        if before is not now and name in before:
            return False
    for table, name, value in done.links:  # noqa: SIM110 - a generator is slower
        if table.get(name) is not value:
            return False
    return True
