"""``train`` and ``eval`` reach the networks that a loss or a value estimator keeps out of torch's sight."""

from __future__ import annotations

from typing import Any

import torchrl.objectives as stock
from torchrl.envs import TransformedEnv
from torchrl.objectives.value import ValueEstimatorBase

from torchrl_devicefix.objectives.slots import hidden_networks
from torchrl_devicefix.swap import Fix, Upstream, fix

FIX = Fix(
    "losses.mode",
    "loss.eval() and loss.train() miss the networks, so a validation batch meets dropout and moves statistics.",
    remedy="They reach every network that the loss or its value estimator runs.",
)


def _train(self: Any, upstream: Upstream, mode: bool = True) -> Any:
    result = upstream(mode)
    for _, network in hidden_networks(self):
        if self not in network.modules():  # a reference to its owner
            network.train(mode)
    for env in self.modules():
        if isinstance(env, TransformedEnv):  # it tells only its transforms, and the world model is in the base env
            env.base_env.train(mode)
    return result


class SwitchesModes(stock.LossModule):
    train = fix(FIX)(_train)


class _EstimatorModes(ValueEstimatorBase):
    train = fix(FIX)(_train)


class CrossQModes(stock.CrossQLoss):
    @fix(FIX)
    def actor_loss(self, upstream: Upstream, *args: Any, **kwargs: Any) -> Any:
        result = upstream(*args, **kwargs)
        if not self.training:  # upstream ends by putting the critic in training mode
            self.qvalue_network.eval()
        return result
