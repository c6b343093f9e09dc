"""``eval`` reaches the networks that a loss or a value estimator hides from torch, and ``train`` undoes it."""

from __future__ import annotations

from typing import Any

import torchrl.objectives as stock
from torch import nn
from torch.nn import RReLU
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.dropout import _DropoutNd
from torchrl.envs import TransformedEnv
from torchrl.modules import BatchRenorm1d, NoisyLinear
from torchrl.objectives.value import ValueEstimatorBase

from torchrl_devicefix.objectives.slots import networks_run_by
from torchrl_devicefix.swap import Fix, Upstream, changed_results, fix, is_unmarked

FIX = Fix(
    "losses.mode",
    "loss.eval() misses the networks, so a validation batch meets dropout and moves statistics.",
    remedy="It reaches every network that the loss or its value estimator runs, and `train()` takes it back.",
)
# On a layer that a loss has taken out of training mode. Not on the loss, since another may share the layer.
_PAUSED = "_paused_by_a_loss"
_MODAL = (_DropoutNd, _NormBase, RReLU, BatchRenorm1d, NoisyLinear)


def _train(self: Any, upstream: Upstream, mode: bool = True) -> Any:
    # A TransformedEnv tells only its transforms, and the world model is in the base env.
    envs = [env.base_env for env in self.modules() if isinstance(env, TransformedEnv)]
    networks = [*networks_run_by(self), *envs]
    layers = list(dict.fromkeys(layer for network in networks for layer in network.modules()))
    were_training = [layer for layer in layers if layer.training]
    result = upstream(mode)
    if not mode and is_unmarked(FIX) and any(_may_heed_its_mode(layer) for layer in layers if layer.training):
        changed_results(FIX)
    if mode:
        _set_modes([(layer, vars(layer).pop(_PAUSED, False) or layer.training) for layer in layers])
    else:
        for layer in were_training:
            vars(layer)[_PAUSED] = True
        for network in networks:
            network.train(False)
    return result


def _set_modes(modes: list[tuple[nn.Module, bool]]) -> None:
    """Parents come first. ``train`` is called, because a layer may do more there than to set its flag."""
    for layer, mode in modes:
        if layer.training != mode:
            layer.train(mode)
    for layer, mode in modes:  # the second parent of a shared layer has had the last word
        if layer.training != mode:
            layer.training = mode


def _may_heed_its_mode(layer: Any) -> bool:
    library = type(layer).__module__.partition(".")[0] in ("torch", "tensordict", "torchrl", "torchrl_devicefix")
    return not library or isinstance(layer, _MODAL) or bool(vars(layer).get("dropout"))


class SwitchesModes(stock.LossModule):
    train = fix(FIX)(_train)


class _EstimatorModes(ValueEstimatorBase):
    train = fix(FIX)(_train)


class CrossQModes(stock.CrossQLoss):
    @fix(FIX)
    def actor_loss(self, upstream: Upstream, *args: Any, **kwargs: Any) -> Any:
        """Upstream ends by putting the whole critic in training mode."""
        critic = self.qvalue_network
        modes = [(layer, layer.training) for layer in critic.modules()]
        result = upstream(*args, **kwargs)
        if not self.training:
            critic.eval()
        elif modes[0][1]:  # CrossQ cannot learn with all of its critic in eval mode
            _set_modes(modes)
        return result
