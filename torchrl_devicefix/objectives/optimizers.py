"""The state of an optimizer follows the loss whose parameters it steps.

A module does not know its optimizers. Those that have stepped are remembered by a hook and follow a move at once,
which frees the old device. Any other, such as one that has only loaded its state, follows before its first step.
"""

from __future__ import annotations

import functools
import importlib
import weakref
from typing import Any

import torch
import torchrl.objectives as stock
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from torchrl_devicefix.objectives.registry import living
from torchrl_devicefix.objectives.slots import hidden_networks
from torchrl_devicefix.objectives.torch_hooks import GlobalHook
from torchrl_devicefix.swap import Fix, Upstream, fix

FIX = Fix(
    "losses.optimizers",
    "An optimizer that has state fails at its next step after the loss is moved or cast.",
    remedy="Its state follows the loss's parameters.",
)
# torch's optimizers keep these in a precision of their own, and the first two on the CPU unless a kernel reads them.
_ON_THE_HOST = ("step", "mu_product")
_SCALARS = (*_ON_THE_HOST, "eta", "mu")

_stepped: dict[int, weakref.ref[Optimizer]] = {}  # by id, since every step of every optimizer looks itself up
# For each loss that was asked to move, the devices and dtypes that each parameter has left, by the parameter's id.
# Not by the parameter itself, which torch could not swap while there is a weak reference to it.
_ever_left = WeakIdKeyDictionary()


class TakesOptimizersAlong(stock.LossModule):
    @fix(FIX)
    def _apply(self, upstream: Upstream, *args: Any, **kwargs: Any) -> Any:
        weights, earlier = _weights(self), _ever_left.get(self, {})
        before = _places(weights)
        result = upstream(*args, **kwargs)
        after = _places(weights)
        left = {key: before[key] - after[key] for key in weights}
        _ever_left[self] = {key: (places | earlier.get(key, set())) - after[key] for key, places in left.items()}
        _HOOK.register()
        for reference in list(_stepped.values()):
            if (optimizer := reference()) is not None:
                _follow(optimizer, left)
        return result


def _weights(loss: Any) -> dict[int, torch.Tensor]:
    borrowed = (network for _, network in hidden_networks(loss))
    tables = (module._parameters for network in (loss, *borrowed) for module in network.modules())
    return {id(weight): weight for table in tables for weight in table.values() if weight is not None}


def _places(weights: dict[int, torch.Tensor]) -> dict[int, set[Any]]:
    return {key: {weight.device, weight.dtype} for key, weight in weights.items()}


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    _meet(optimizer)


@torch.compiler.assume_constant_result  # in a compiled step it runs once, while that is traced
def _meet(optimizer: Optimizer) -> None:
    if (key := id(optimizer)) not in _stepped:
        _stepped[key] = weakref.ref(optimizer, functools.partial(_stepped.pop, key))
        for loss in living(_ever_left) if optimizer.state else ():
            left = _ever_left[loss]
            _follow(optimizer, {own: left[own] for own in left.keys() & _weights(loss)})


def _follow(optimizer: Optimizer, left: dict[int, set[Any]]) -> None:
    # Another library's optimizer may keep its state apart on purpose, offloaded or in a higher precision. So only
    # what is where the weight was follows. torch's also catch up with a network that was moved before its loss.
    is_torchs = type(optimizer).step.__module__.startswith("torch.optim.")
    for group in optimizer.param_groups:
        for weight in group["params"]:
            if id(weight) in left and not weight.is_meta and (state := optimizer.state.get(weight)):
                origins = None if is_torchs else left[id(weight)]
                state.update({key: _placed(key, value, weight, group, origins) for key, value in state.items()})


def _placed(key: str, value: Any, weight: torch.Tensor, group: dict[str, Any], origins: set[Any] | None) -> Any:
    def place(tensor: torch.Tensor) -> torch.Tensor:
        stays = key in _ON_THE_HOST and tensor.is_cpu and not (group.get("capturable") or group.get("fused"))
        moves = not stays and (origins is None or tensor.device in origins)
        is_cast = key not in _SCALARS and tensor.is_floating_point() and weight.is_floating_point()
        is_cast = is_cast and (origins is None or tensor.dtype in origins)
        return tensor.to(weight.device if moves else tensor.device, weight.dtype if is_cast else tensor.dtype)

    return tree_map_only(torch.Tensor, place, value)


_HOOK = GlobalHook(
    FIX, importlib.import_module("torch.optim.optimizer"), "register_optimizer_step_pre_hook", _before_step
)
