"""Every place in which a loss holds a tensor.

A loss registers the parameters of each network as a ``TensorDictParams`` and keeps the network itself out of
``nn.Module``'s sight, in its ``__dict__``. One weight therefore sits in several places, and torch knows one of them.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictParams
from torch import nn
from torchrl.objectives import LossModule
from torchrl.objectives.value import ValueEstimatorBase

# Most attributes of a module are of these types, and asking whether one is a tensordict is slow.
_BOOKKEEPING = frozenset((dict, OrderedDict, set, list, bool, int, type(None)))
_USERS_OF_NETWORKS = frozenset((LossModule, ValueEstimatorBase))


@dataclass(eq=False, slots=True)
class Slot:
    """One place that holds a tensor.

    Attributes:
        owner: A module or a tensordict.
        key: The tensor's name in a module, or its nested key in a tensordict.
        path: The attribute path from the loss. For a saved tensor, that is its key in the state dict.
        registered: torch reaches the tensor from the loss.
        saved: The loss's state dict holds it.
        owned: It is a parameter or a buffer of its owner. Other attributes only follow the tensor that they alias.
    """

    owner: Any
    key: tuple[str, ...]
    path: str
    registered: bool
    saved: bool
    owned: bool

    def get(self) -> torch.Tensor:
        return self._holder()[self.key[-1]]

    def set(self, tensor: torch.Tensor) -> None:
        """Write past locks and ``__setattr__``, which would wrap the tensor or move it to another table."""
        node = self.owner
        for depth, name in enumerate(self.key):
            if isinstance(node, TensorDictParams):
                flat = ".".join(self.key[depth:])
                _table_with(node, flat)[flat] = tensor
            if is_tensordict(node):
                node = entries(node)[name]
        self._holder()[self.key[-1]] = tensor

    def _holder(self) -> dict[str, Any]:
        # Looked up each time, because TensorDictParams replaces its inner tensordict in every move.
        node = self.owner
        if not is_tensordict(node):
            return _table_with(node, self.key[0])
        for name in self.key[:-1]:
            node = entries(node)[name]
        return entries(node)


def is_tensordict(value: object) -> bool:
    if type(value) is TensorDict:  # isinstance is slow on these abstract classes
        return True
    kinds = type(value).__mro__
    return isinstance(vars(value).get("_param_td"), TensorDict) if TensorDictParams in kinds else TensorDict in kinds


def content(tensordict: Any) -> Any:
    return tensordict._param_td if TensorDictParams in type(tensordict).__mro__ else tensordict


def entries(tensordict: Any) -> dict[str, Any]:
    return (tensordict if type(tensordict) is TensorDict else content(tensordict))._tensordict


def _table_with(module: nn.Module, name: str) -> dict[str, Any]:
    if name in module._parameters:
        return module._parameters
    return module._buffers if name in module._buffers or isinstance(module, TensorDictParams) else vars(module)


def hidden_networks(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The networks that a loss or a value estimator uses without registering them."""
    if not _USERS_OF_NETWORKS.isdisjoint(type(module).__mro__):
        for name, value in list(vars(module).items()):
            if isinstance(value, nn.Module) and not isinstance(value, LossModule) and not name.startswith("_cache"):
                yield name, value


def networks_run_by(module: nn.Module) -> list[nn.Module]:
    """The hidden networks, without a reference to the module's own parent."""
    return [network for _, network in hidden_networks(module) if module not in network.modules()]


def parts(root: nn.Module, root_prefix: str = "") -> list[tuple[str, nn.Module, bool]]:
    """Each module of ``root`` with its prefix and whether it is registered. An inner loss looks after its own."""
    found: list[tuple[str, nn.Module, bool]] = []
    hidden: list[tuple[str, nn.Module]] = []
    seen: set[int] = set()

    def visit(prefix: str, module: nn.Module, registered: bool) -> None:
        half_unpickled = "_modules" not in vars(module)
        if half_unpickled or (id(module) in seen and not registered):
            return
        seen.add(id(module))
        found.append((prefix, module, registered))
        hidden.extend((f"{prefix}{name}.", network) for name, network in hidden_networks(module))
        for name, child in list(module._modules.items()):
            if child is not None and LossModule not in type(child).__mro__:
                visit(f"{prefix}{name}.", child, registered)

    visit(root_prefix, root, True)
    for prefix, network in hidden:
        visit(prefix, network, False)
    return found


def slots_of(root: nn.Module, root_prefix: str = "") -> list[Slot]:
    modules = parts(root, root_prefix)
    return [slot for prefix, module, registered in modules for slot in _own_slots(module, prefix, registered)]


def _own_slots(module: nn.Module, prefix: str, registered: bool) -> Iterator[Slot]:
    if is_tensordict(module):
        for key in _leaf_keys(module):
            yield Slot(module, key, prefix + ".".join(key), registered, saved=registered, owned=True)
        return
    for name, tensor in (*module._parameters.items(), *module._buffers.items()):
        if tensor is not None:
            saved = registered and name not in module._non_persistent_buffers_set
            yield Slot(module, (name,), prefix + name, registered, saved, owned=True)
    for name, value in vars(module).items():
        if type(value) in _BOOKKEEPING or name.startswith("_cache"):
            continue
        if isinstance(value, torch.Tensor):
            yield Slot(module, (name,), prefix + name, registered=False, saved=False, owned=False)
        elif isinstance(value, TensorDict):
            for key in _leaf_keys(value):
                yield Slot(value, key, ".".join((prefix + name, *key)), registered=False, saved=False, owned=False)


def _leaf_keys(tensordict: Any) -> Iterator[tuple[str, ...]]:
    for name, value in entries(tensordict).items():
        if isinstance(value, torch.Tensor):
            yield (name,)
        elif is_tensordict(value):
            yield from ((name, *key) for key in _leaf_keys(value))


def nodes(tensordict: Any) -> Iterator[Any]:
    """A tensordict and those inside it, innermost first."""
    for value in entries(tensordict).values():
        if is_tensordict(value):
            yield from nodes(value)
    if content(tensordict) is not tensordict:
        yield content(tensordict)
    yield tensordict


def tensordicts_of(slots: list[Slot]) -> list[Any]:
    return list({id(slot.owner): slot.owner for slot in slots if is_tensordict(slot.owner)}.values())


def functional_networks(loss: nn.Module) -> Iterator[tuple[str, nn.Module, Any]]:
    """The name of each functional network, the network, and its ``<name>_params``."""
    for name, network in hidden_networks(loss):
        params = loss._modules.get(f"{name}_params")
        if params is not None and is_tensordict(params):
            yield name, network, params


def functional_pairs(loss: nn.Module, only_ensembles: bool = False) -> Iterator[list[tuple[Slot, Slot]]]:
    """For each functional network: its own slots, each with the matching one of ``<name>_params``."""
    for name, network, params in functional_networks(loss):
        if params.batch_dims or not only_ensembles:
            own = {slot.path.removeprefix(name): slot for slot in slots_of(network, f"{name}.") if slot.registered}
            leaves = {slot.path.removeprefix(f"{name}_params"): slot for slot in slots_of(params, f"{name}_params.")}
            yield [(own[path], leaf) for path, leaf in leaves.items() if path in own]


def pairs_of(loss: nn.Module, name: str) -> list[tuple[Slot, Slot]]:
    """The same for one network."""
    return [pair for pairs in functional_pairs(loss) for pair in pairs if pair[0].path.startswith(f"{name}.")]
