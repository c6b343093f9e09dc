"""A critic's lazy layers take their shapes from the first batch, before it is detached, stacked or held out."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
import torchrl.objectives as stock
from tensordict import TensorDict, TensorDictBase, is_tensor_collection
from torch import nn
from torchrl.envs import step_mdp
from torchrl.modules import set_recurrent_mode
from torchrl.objectives import utils
from torchrl.objectives.value import ValueEstimatorBase, advantages

from torchrl_devicefix.objectives.lazy import has_lazy_tensors
from torchrl_devicefix.objectives.subclasses import inherit_forward
from torchrl_devicefix.swap import Fix, Upstream, fix, fix_function

FIX = Fix(
    "losses.lazy_critics",
    "Value estimators, and on-policy losses that compute their own advantage, fail on a critic with lazy layers.",
    remedy="The layers take their shapes from the first batch.",
)


def _is_waiting(network: object) -> bool:
    return not torch.compiler.is_compiling() and isinstance(network, nn.Module) and has_lazy_tensors(network)


def _shape(network: Any, batch: TensorDictBase) -> None:
    """Run the network once. In eval mode, so that running statistics do not see the batch twice."""
    modes = {module: module.training for module in network.modules()}
    try:
        for module in modes:
            module.training = False
        with torch.no_grad():
            network(batch.copy())
    finally:
        for module, mode in modes.items():
            module.training = mode


def _batch_of(loss: Any, args: Any, kwargs: dict[str, Any]) -> TensorDictBase:
    """A loss also takes its entries as separate tensors."""
    batch = args[0] if args else kwargs.get("tensordict")
    if is_tensor_collection(batch):
        return batch  # type: ignore[return-value]
    names = {key if isinstance(key, str) else "_".join(key): key for key in loss.in_keys}
    entries = dict(zip(loss.in_keys, args, strict=False)) | {
        names[name]: kwargs[name] for name in names.keys() & kwargs
    }
    return TensorDict(entries)


def _forward(self: Any, upstream: Upstream, *args: Any, **kwargs: Any) -> Any:
    if _is_waiting(self.critic_network):
        batch = _batch_of(self, args, kwargs)
        if batch.get(self.tensor_keys.advantage, None) is None:  # otherwise stock works, and draws in its own order
            with set_recurrent_mode(True):
                _shape(self.critic_network, batch)
    return upstream(*args, **kwargs)


class A2CCritic(stock.A2CLoss):
    forward = fix(FIX)(_forward)


class PPOCritic(stock.PPOLoss):
    forward = fix(FIX)(_forward)


class ClipPPOCritic(stock.ClipPPOLoss):
    forward = fix(FIX)(_forward)


class KLPENPPOCritic(stock.KLPENPPOLoss):
    forward = fix(FIX)(_forward)


class ReinforceCritic(stock.ReinforceLoss):
    forward = fix(FIX)(_forward)


class _EstimatorCritic(ValueEstimatorBase):
    @fix(FIX)
    def _call_value_nets(self, upstream: Upstream, data: TensorDictBase, *args: Any, **kwargs: Any) -> Any:
        if not _is_waiting(self.value_network):
            return upstream(data, *args, **kwargs)
        _shape(self.value_network, data)  # under vmap they could not draw their weights
        with utils.hold_out_net(self.value_network):
            return upstream(data, *args, **kwargs)

    @fix(FIX)
    def _next_value(self, upstream: Upstream, tensordict: TensorDictBase, target_params: Any, kwargs: Any) -> Any:
        if target_params is None and _is_waiting(self.value_network):
            _shape(self.value_network, step_mdp(tensordict, keep_other=False))
        return upstream(tensordict, target_params, kwargs)


# The name, because torch.compile cannot trace a wrapped method of the class.
@fix_function(FIX, "hold_out_net", advantages)
def _hold_out(upstream: Upstream, network: nn.Module) -> Any:
    """A lazy weight refuses ``requires_grad_``. The methods above hold it out once it has its shape."""
    return contextlib.nullcontext() if _is_waiting(network) else upstream(network)


inherit_forward(FIX)
