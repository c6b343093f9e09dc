"""Building a loss on the meta device, its stateless meta copy, and what it says when it is run there."""

from __future__ import annotations

import contextlib
import itertools
from typing import Any

import torch
import torchrl.objectives as stock
from tensordict import is_tensor_collection
from tensordict.nn.utils import biased_softplus
from torch import nn
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode
from torchrl.modules import value_norm
from torchrl.modules.tensordict_module import actors

from torchrl_devicefix.devices.backends import CPU
from torchrl_devicefix.devices.location import default_device, weights_device
from torchrl_devicefix.objectives.constants import put
from torchrl_devicefix.objectives.lazy import LazyClones, deep_copyable, has_lazy_tensors
from torchrl_devicefix.objectives.slots import slots_of
from torchrl_devicefix.swap import Fix, Upstream, fix

FIX = Fix(
    "losses.meta",
    "Losses cannot be built on meta networks, the meta copy refuses lazy layers, and errors give no advice.",
    remedy="Every loss can be built on meta or sent there, and comes back by `to_empty` and a load, or by "
    "`assign=True`.",
)
META = torch.device("meta")
_ADVICE = (
    "Call loss.to_empty(device=...) and then loss.load_state_dict(checkpoint), "
    "or call loss.load_state_dict(checkpoint, assign=True)."
)


class _ValuesUnknown(TorchFunctionMode):
    """Answers questions about the values of meta tensors, for code in which the answer does not matter."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.Tensor.item, torch.Tensor.__bool__) and args[0].is_meta:
            return 0.0 if func is torch.Tensor.item else False
        return func(*args, **(kwargs or {}))


def _stateless(upstream: Any, param: Any) -> Any:
    """The stateless stand-in for one tensor. Every loss that keeps a meta copy makes it with this."""
    if not is_lazy(param):
        return upstream(param)
    lazy_class: Any = type(param)
    return deep_copyable(lazy_class(requires_grad=False, device=META, dtype=param.dtype))


class LivesOnMeta(stock.LossModule):
    _make_meta_params = fix(FIX)(_stateless)

    @fix(FIX)
    def convert_to_functional(self, upstream: Upstream, module: Any, *args: Any, **kwargs: Any) -> None:
        networks = module if isinstance(module, list | tuple) else [module]
        with contextlib.ExitStack() as stack:
            if (
                weights_device(module, or_first=True) == META
            ):  # an ensemble's members are drawn within the range of the weights
                stack.enter_context(_ValuesUnknown())
            if any(isinstance(network, nn.Module) and has_lazy_tensors(network) for network in networks):
                stack.enter_context(LazyClones())
            upstream(module, *args, **kwargs)

    @fix(FIX)
    def __call__(self, upstream: Upstream, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return upstream(*args, **kwargs)
        _refuse_real_data(self, *args, *kwargs.values())
        try:
            return upstream(*args, **kwargs)
        except RuntimeError as error:
            if "meta" in str(error).lower() and _ADVICE not in str(error) and _meta_keys(self):
                raise _on_meta_error(self) from error
            raise

    @fix(FIX)
    def _maybe_get_priority_weight(self, upstream: Upstream, tensordict: Any) -> Any:
        # The first thing that actor_loss, value_loss and their like do, which scripts call without __call__.
        if not torch.compiler.is_compiling():
            _refuse_real_data(self, tensordict)
        return upstream(tensordict)


def _refuse_real_data(loss: nn.Module, *inputs: Any) -> None:
    """Some kernels take meta weights with real data and return garbage. A meta batch, to infer shapes, is fine."""
    if _has_real_weight(loss):
        return
    weights = nn.Module.parameters(loss)
    first = next(weights, None)
    if first is None:
        first = next(weights := loss.buffers(), None)  # type: ignore[assignment]
    if first is None or not first.is_meta or not all(weight.is_meta for weight in weights):
        return
    leaves = (value.values(True, True) if is_tensor_collection(value) else [value] for value in inputs)
    if any(isinstance(leaf, torch.Tensor) and not leaf.is_meta for leaf in itertools.chain.from_iterable(leaves)):
        raise _on_meta_error(loss)


def _has_real_weight(module: Any) -> bool:
    """A quick look at the first few, since every call of a loss asks."""
    if module is None:
        return False
    for weight in module._parameters.values():
        return weight is not None and not weight.is_meta
    return any(map(_has_real_weight, module._modules.values()))


def _meta_keys(loss: nn.Module) -> list[str]:
    return [name for name, tensor in (*loss.named_parameters(), *loss.named_buffers()) if tensor.is_meta]


def _on_meta_error(loss: nn.Module) -> RuntimeError:
    first, *others = _meta_keys(loss)
    return RuntimeError(
        f"{type(loss).__name__} cannot run: {first} and {len(others)} other tensors are on the meta device, "
        f"where they have no values. {_ADVICE}"
    )


class _BiasedSoftplus(biased_softplus):
    @fix(FIX)
    def __init__(self, upstream: Upstream, *args: Any, **kwargs: Any) -> None:
        # The scale of NormalParamExtractor, and so of most actors. It works its offset out in a tensor.
        with CPU if default_device() == META else contextlib.nullcontext():
            upstream(*args, **kwargs)


class DDPGOnMeta(stock.DDPGLoss):
    @fix(FIX)
    def loss_value(self, upstream: Upstream, tensordict: Any) -> Any:
        # The actor first runs with its target's weights, which a lazy layer has not made yet.
        if not torch.compiler.is_compiling() and any(map(is_lazy, self.actor_network_params.parameters())):
            with torch.no_grad():
                self.actor_network(tensordict.select(*self.actor_in_keys, strict=False))
        return upstream(tensordict)


class PPOOnMeta(stock.PPOLoss):
    @fix(FIX)
    def __init__(self, upstream: Upstream, *args: Any, **kwargs: Any) -> None:
        actor = args[0] if args else kwargs.get("actor_network", kwargs.get("actor"))
        device = kwargs.get("device") or weights_device(actor, or_first=True) or default_device()
        if torch.device(device) != META:
            return upstream(*args, **kwargs)
        upstream(*args, **{**kwargs, "device": CPU})  # it reads critic_coeff back from its buffer
        self._buffers.update({name: buffer.to(META) for name, buffer in self._buffers.items() if buffer is not None})


def _init_with_bounds(self: Any, upstream: Upstream, *args: Any, **kwargs: Any) -> None:
    with contextlib.ExitStack() as stack:
        if default_device() == META:  # the bounds are checked, and then sent to the networks' device
            stack.enter_context(CPU)
        if weights_device(args[0] if args else kwargs.get("actor_network"), or_first=True) == META:
            stack.enter_context(_ValuesUnknown())
        upstream(*args, **kwargs)


class TD3OnMeta(stock.TD3Loss):
    __init__ = fix(FIX)(_init_with_bounds)


class TD3BCOnMeta(stock.TD3BCLoss):
    __init__ = fix(FIX)(_init_with_bounds)


class _PercentileValueNorm(value_norm.PercentileValueNorm):
    @fix(FIX)
    def __init__(self, upstream: Upstream, *args: Any, **kwargs: Any) -> None:
        upstream(*args, **kwargs)
        if self._q.is_meta:  # no checkpoint holds it
            slot = next(slot for slot in slots_of(self) if slot.path == "_q")
            put(slot, self._q, torch.tensor(self.quantiles, device=CPU))


class _DDPMModule(actors._DDPMModule):
    @fix(FIX)
    def _apply(self, upstream: Upstream, fn: Any, recurse: bool = True) -> Any:
        # Upstream copies its schedule over the result of fn, which a schedule on the meta device cannot give.
        dtypes = {name: buffer.dtype for name, buffer in self.named_buffers(recurse=False) if buffer.is_meta}
        if not dtypes:
            return upstream(fn, recurse=recurse)
        nn.Module._apply(self, fn, recurse=recurse)
        for name, dtype in dtypes.items():
            setattr(self, name, getattr(self, name).to(dtype))
        return self
