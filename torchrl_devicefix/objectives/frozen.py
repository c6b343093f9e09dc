"""A weight that the user has frozen stays as it is, and a network that is held out gets no gradient."""

from __future__ import annotations

from typing import Any

import torch
import torchrl.objectives as stock
from tensordict import TensorDict
from torch import nn
from torch.nn.parameter import is_lazy
from torchrl.objectives import utils

from torchrl_devicefix.objectives.slots import pairs_of
from torchrl_devicefix.swap import Fix, Upstream, changed_results, fix

FIX = Fix(
    "losses.frozen",
    "An ensemble redraws and trains a critic's frozen weights, and hold_out_net thaws them or holds nothing out.",
    remedy="Frozen weights keep their values and get no gradient.",
)


class KeepsFrozenMembers(stock.LossModule):
    @fix(FIX)
    def convert_to_functional(self, upstream: Upstream, module: Any, module_name: str, *args: Any, **kw: Any) -> None:
        upstream(module, module_name, *args, **kw)
        networks = module if isinstance(module, list | tuple) else [module]
        if all(weight.requires_grad for weight in networks[0].parameters()):
            return
        given = [TensorDict.from_module(network) for network in networks]
        targets = self._modules.get(f"target_{module_name}_params")
        for own, leaf in pairs_of(self, module_name):
            members = leaf.get()
            if members is own.get() or not isinstance(members, nn.Parameter) or is_lazy(members):
                continue
            originals = [weights.get(leaf.key) for weights in given]
            if not any(weight.requires_grad for weight in originals):
                changed_results(FIX)
                members.requires_grad_(False).data.copy_(torch.stack(originals))
                if targets is not None:
                    targets.get(leaf.key).data.copy_(members)  # type: ignore[operator]


class _HoldOutNet(utils.hold_out_net):
    @fix(FIX)
    def __init__(self, upstream: Upstream, network: nn.Module) -> None:
        """Upstream takes the first weight for all of them, and ends by making them all trainable."""
        upstream(network)
        weights = list(network.parameters())
        trained = [weight for weight in weights if weight.requires_grad]
        if trained and len(trained) < len(weights):
            changed_results(FIX)
            self.mode = True
            if not torch.compiler.is_dynamo_compiling():  # there upstream swaps the weights, and sets no flag
                self.network = nn.Module()
                self.network._parameters.update({str(at): weight for at, weight in enumerate(trained)})
