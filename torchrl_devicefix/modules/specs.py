"""The specs of actors and exploration modules follow their module."""

from __future__ import annotations

from typing import Any

import tensordict.nn
import torch
import torchrl.modules as stock
from torch import nn

from torchrl_devicefix.devices.backends import CPU
from torchrl_devicefix.devices.location import default_device
from torchrl_devicefix.modules.masks import action_spec, refresh_mask, remember_origin
from torchrl_devicefix.modules.moves import Move, assigned_move, move_attributes, weightless_parts
from torchrl_devicefix.swap import Fix, Upstream, fix

FIX = Fix(
    "modules.specs",
    "Specs of actors and exploration modules stay behind in most moves, and a cast turns integer specs to floats.",
    remedy="They follow every move, also through a parent. Integer specs stay integer.",
)
_HOLDERS = (
    stock.SafeModule,
    stock.SafeProbabilisticModule,
    stock.QValueModule,
    stock.DecisionTransformerInferenceWrapper,
    stock.AdditiveGaussianModule,
    stock.OrnsteinUhlenbeckProcessModule,
)


def move_spec(module: nn.Module, fn: Move) -> None:
    if isinstance(module, stock.TanhModule):
        move_attributes(module, fn, "spec", "non_trivial")
    elif isinstance(module, stock.EGreedyModule):
        origin = action_spec(module)
        move_attributes(module, fn, "_spec")
        remember_origin(action_spec(module), origin)
    elif isinstance(module, _HOLDERS):
        move_attributes(module, fn, "_spec")


def _apply(self: Any, upstream: Upstream, fn: Move, *args: Any, **kwargs: Any) -> Any:
    result = upstream(fn, *args, **kwargs)
    move_spec(self, fn)
    return result


def _load(self: Any, upstream: Upstream, state: Any, prefix: str, metadata: Any, *args: Any, **kwargs: Any) -> None:
    move = assigned_move(self, state, prefix, metadata)
    upstream(state, prefix, metadata, *args, **kwargs)
    if move is not None:
        for module in (self, *weightless_parts(self)):
            move_spec(module, move)


def _init(self: Any, upstream: Upstream, *args: Any, device: Any = None, **kwargs: Any) -> None:
    target = default_device() if device is None else torch.device(device)
    if device is None and target.type != "meta":
        upstream(*args, **kwargs)
        return
    # `device=` is one more move. Upstream leaves the spec behind, or drops its mask or, on meta, its bounds.
    with CPU:
        upstream(*args, **kwargs)

    def move(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(target)

    nn.Module._apply(self, move)  # not a subclass's own, whose `__init__` has yet to finish
    move_spec(self, move)


class SafeModuleSpecs(stock.SafeModule):
    _apply = fix(FIX)(_apply)
    _load_from_state_dict = fix(FIX)(_load)

    @fix(FIX)
    def to(self, upstream: Upstream, *args: Any, **kwargs: Any) -> Any:
        # Upstream takes one argument, casts integer specs, and sends bounds to the meta device for good.
        if "dest" in kwargs:
            args = (kwargs.pop("dest"), *args)
        result = super(stock.SafeModule, self).to(*args, **kwargs)
        spec = vars(self).get("_spec")
        if spec is not None and spec.device is None and torch._C._nn._parse_to(*args, **kwargs)[0] == CPU:
            self._spec = spec.to(CPU)  # as upstream does; `_apply` cannot tell this move from a cast
        return result


class SequenceSpecs(tensordict.nn.TensorDictSequential):
    """A head such as QValueModule has no tensors, so only its sequence sees where a load puts the weights."""

    _load_from_state_dict = fix(FIX)(_load)


class ProbabilisticSpecs(stock.SafeProbabilisticModule):
    _apply = fix(FIX)(_apply)


class QValueSpecs(stock.QValueModule):
    _apply = fix(FIX)(_apply)
    _load_from_state_dict = fix(FIX)(_load)


class TanhSpecs(stock.TanhModule):
    _apply = fix(FIX)(_apply)
    _load_from_state_dict = fix(FIX)(_load)

    @fix(FIX)
    def __init__(self, upstream: Upstream, *args: Any, spec: Any = None, **kwargs: Any) -> None:
        if spec is not None or default_device().type != "meta":
            upstream(*args, spec=spec, **kwargs)
            return
        # Upstream compares the bounds that it makes, and meta tensors have no values.
        with CPU:
            upstream(*args, **kwargs)
        self.to("meta")


class DecisionTransformerSpecs(stock.DecisionTransformerInferenceWrapper):
    _apply = fix(FIX)(_apply)
    _load_from_state_dict = fix(FIX)(_load)


class EGreedySpecs(stock.EGreedyModule):
    __init__ = fix(FIX)(_init)
    _apply = fix(FIX)(_apply)
    _load_from_state_dict = fix(FIX)(_load)

    @fix(FIX)
    def forward(self, upstream: Upstream, tensordict: Any) -> Any:
        refresh_mask(self)
        return upstream(tensordict)


class GaussianSpecs(stock.AdditiveGaussianModule):
    __init__ = fix(FIX)(_init)
    _apply = fix(FIX)(_apply)
    _load_from_state_dict = fix(FIX)(_load)


class OrnsteinUhlenbeckSpecs(stock.OrnsteinUhlenbeckProcessModule):
    __init__ = fix(FIX)(_init)
    _apply = fix(FIX)(_apply)
    _load_from_state_dict = fix(FIX)(_load)
