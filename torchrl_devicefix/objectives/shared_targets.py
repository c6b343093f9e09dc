"""The target of a trunk that another network trains. The loss holds only a view of it, which upstream passes over."""

from __future__ import annotations

from typing import Any

import torchrl.objectives as stock
from tensordict import TensorDict
from torch import nn

from torchrl_devicefix.objectives.slots import functional_pairs
from torchrl_devicefix.objectives.target_leaves import selected_keys, tensors_at
from torchrl_devicefix.swap import Fix, Upstream, changed_results, fix

FIX = Fix(
    "losses.shared_targets",
    "With separate_losses=True, the critic's target keeps the first weights of a trunk that the actor trains.",
    remedy="It follows the trunk like any other weight.",
)


class CarriesSharedTrunks(stock.TargetNetUpdater):
    @fix(FIX)
    def init_(self: Any, upstream: Upstream) -> None:
        upstream()
        loss, selected = self.loss_module, selected_keys(self)
        views = [
            (leaf.path.partition(".")[0], leaf.key)
            for pairs in functional_pairs(loss)
            for own, leaf in pairs
            if own.get().requires_grad and not isinstance(leaf.get(), nn.Parameter)
        ]
        if missed := [view for view in views if view[0] in self._source_names and view not in selected]:
            changed_results(FIX)
            tensors = {(name, *key): tensors_at(loss, name, key) for name, key in (*selected, *missed)}
            self._sources = TensorDict({key: source for key, (source, _) in tensors.items()}).lock_()
            targets = {(f"target_{name}", *key): target for (name, *key), (_, target) in tensors.items()}
            self._targets = TensorDict(targets).lock_()
