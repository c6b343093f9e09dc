"""The living losses, for fixes that are told only of a module and must leave other people's modules alone."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from typing import Any, cast

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary
from torchrl.objectives import LossModule

from torchrl_devicefix.objectives.slots import parts
from torchrl_devicefix.swap import Fix, Upstream, fix_function

# For each loss, its children when it was last looked at, and all its modules by their id.
_losses = WeakIdKeyDictionary()


def living(objects: WeakIdKeyDictionary) -> list[Any]:
    """The keys. Iterating over the dict would fail if another thread added one meanwhile."""
    return [key for reference in objects.keyrefs() if (key := reference()) is not None]


def watch_losses(fix: Fix, tell: Callable[[nn.Module], None] = lambda loss: None) -> None:
    """Take note of each loss that gets a functional network while ``fix`` is on."""

    def take_note(loss: nn.Module, upstream: Upstream, *args: Any, **kwargs: Any) -> None:
        upstream(*args, **kwargs)
        _losses[loss] = None, {}
        tell(loss)

    for name in ("convert_to_functional", "__setstate__"):
        fix_function(fix, name, cast(Any, LossModule))(take_note)


def children_of(loss: nn.Module) -> list[int]:
    """They change when the loss gets a network, or a value estimator, which may bring copies of networks."""
    return list(map(id, vars(loss).get("_modules", {}).values()))


def losses_over(module: nn.Module) -> Iterator[nn.Module]:
    for loss in living(_losses):
        children, members = _losses[loss]
        if children != (children := children_of(loss)):
            members = weakref.WeakValueDictionary({id(part): part for _, part, _ in parts(loss)})
            _losses[loss] = children, members
        if id(module) in members:
            yield loss
