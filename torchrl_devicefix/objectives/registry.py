"""The living losses, for fixes that are told only of a module and must leave other people's modules alone."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, cast

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary
from torchrl.objectives import LossModule

from torchrl_devicefix.objectives.slots import parts
from torchrl_devicefix.swap import Fix, Upstream, after_fork, fix_function

# For each loss, its children when it was last looked at, and all its modules by their id.
_losses = WeakIdKeyDictionary()


class _Index:
    """The losses by the id of each of their modules, so that a module in none of them costs one look-up."""

    def __init__(self) -> None:
        self.losses: dict[int, list[weakref.ref[nn.Module]]] = {}
        self.is_stale = False
        self.lock = threading.RLock()

    def refresh(self) -> None:
        with self.lock:
            self.is_stale = False
            losses: dict[int, list[weakref.ref[nn.Module]]] = {}
            for loss in living(_losses):
                children, members = _losses[loss]
                if children != (children := children_of(loss)):
                    members = weakref.WeakValueDictionary({id(part): part for _, part, _ in parts(loss)})
                    _losses[loss] = children, members
                for member in members:
                    losses.setdefault(member, []).append(weakref.ref(loss))
            self.losses = losses


_index = _Index()
after_fork(lambda: setattr(_index, "lock", threading.RLock()))


def living(objects: WeakIdKeyDictionary) -> list[Any]:
    """The keys. Iterating over the dict would fail if another thread added one meanwhile."""
    return [key for reference in objects.keyrefs() if (key := reference()) is not None]


def watch_losses(fix: Fix, tell: Callable[[nn.Module], None] = lambda loss: None) -> None:
    """Take note of each loss that gets a functional network while ``fix`` is on."""

    def take_note(loss: nn.Module, upstream: Upstream, *args: Any, **kwargs: Any) -> None:
        upstream(*args, **kwargs)
        _losses[loss] = None, {}
        _index.is_stale = True
        tell(loss)

    for name in ("convert_to_functional", "__setstate__"):
        fix_function(fix, name, cast(Any, LossModule))(take_note)
    for name in ("__setattr__", "add_module"):
        fix_function(fix, name, cast(Any, LossModule))(_note_child)


def _note_child(loss: nn.Module, upstream: Upstream, name: str, module: Any) -> None:
    upstream(name, module)
    if isinstance(module, nn.Module):
        _index.is_stale = True


def children_of(loss: nn.Module) -> list[int]:
    """They change when the loss gets a network, or a value estimator, which may bring copies of networks."""
    return list(map(id, vars(loss).get("_modules", {}).values()))


def may_be_in_a_loss(module: nn.Module) -> bool:
    return _index.is_stale or id(module) in _index.losses


def losses_over(module: nn.Module) -> Iterator[nn.Module]:
    with _index.lock:
        if _index.is_stale:
            _index.refresh()
        candidates = _index.losses.get(id(module), ())
    for reference in candidates:
        # The id may be that of a module that has died since.
        if (loss := reference()) is not None and id(module) in _losses[loss][1]:
            yield loss
