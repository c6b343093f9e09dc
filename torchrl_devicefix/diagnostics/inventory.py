"""Finds the tensors and specs that an object holds, with their attribute paths. It changes nothing."""

from __future__ import annotations

import collections
import contextlib
import functools
import heapq
import itertools
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import LazyStackedTensorDict, TensorDictBase, is_non_tensor
from tensordict.nn import TensorDictParams
from torch import nn
from torchrl.data import Composite, NonTensor, TensorSpec

from torchrl_devicefix.diagnostics.sources import library_path

# The items of a longer sequence, such as a ListStorage's, share the path `[*]`.
_LONGEST_LISTED = 32
_LIBRARIES_WITH_TENSORS = ("torch", "torchrl", "tensordict", "torchrl_devicefix")
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")
_BACK_REFERENCES = ("_parent", "_container")
_ENV_SPECS = ("observation_spec", "action_spec", "state_spec", "reward_spec", "done_spec")


@dataclass(frozen=True, eq=False)
class Node:
    """A value, and the way to it."""

    value: Any
    step: str
    parent: Node | None = None
    position: tuple[int, ...] = ()

    @property
    def path(self) -> str:
        return "".join(node.step for node in reversed(list(self.lineage()))).removeprefix(".")

    def lineage(self) -> Iterator[Node]:
        """This node, its parent, and so on."""
        node: Node | None = self
        while node is not None:
            yield node
            node = node.parent

    @property
    def is_leaf(self) -> bool:
        return isinstance(self.value, torch.Tensor | TensorSpec) and not isinstance(self.value, Composite | NonTensor)

    @property
    def device(self) -> torch.device | None:
        """Of a leaf. A spec may have none."""
        return with_index(self.value.device)


def with_index(device: Any) -> torch.device | None:
    """Makes ``cuda`` and ``cuda:0`` compare equal."""
    if device is None or device == "auto":
        return None
    device = torch.device(device)
    if device.type in ("cpu", "meta"):
        return torch.device(device.type)
    return torch.device(device.type, device.index or 0)


def instance_of(value: object, module: str, name: str) -> bool:
    """``isinstance`` for a class whose module is costly, or has side effects, to import."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_updater(value: object) -> bool:
    return instance_of(value, "torchrl.objectives.utils", "TargetNetUpdater")


def walk(roots: Iterable[tuple[str, Any]]) -> Iterator[Node]:
    """Everything under the named roots, once each and by its plainest path."""
    order = itertools.count()
    queue = [(0, next(order), Node(value, name, position=(index,))) for index, (name, value) in enumerate(roots)]
    seen: dict[int, Any] = {}  # the values are kept, so that their ids stay theirs
    while queue:
        cost, _, node = heapq.heappop(queue)
        if id(node.value) in seen:
            continue
        seen[id(node.value)] = node.value
        yield node
        for index, (step, child) in enumerate(_children(node)):
            if not isinstance(child, str | bytes | int | float | None):
                entry = Node(child, step, node, (*node.position, index))
                heapq.heappush(queue, (cost + _obscurity(entry), next(order), entry))


def _obscurity(node: Node) -> int:
    """A weight is named after its module, not after an optimizer, an updater or a cache, and publicly if it can be."""
    owner = node.parent.value if node.parent else None
    if node.step.startswith("._cache") or isinstance(owner, torch.optim.Optimizer) or is_updater(owner):
        return 100
    return 3 if node.step.startswith("._") else 1


def _children(node: Node) -> Iterable[tuple[str, Any]]:
    value = node.value
    if isinstance(value, torch.Tensor):
        return ()
    if isinstance(value, LazyStackedTensorDict):
        return _items(value.tensordicts)
    if isinstance(value, TensorDictBase):
        entries = [] if is_non_tensor(value) else value.items()
        in_state_dict = any(isinstance(above.value, TensorDictParams) for above in node.lineage())
        return [(f".{key}" if in_state_dict else _subscript(key), entry) for key, entry in entries]
    if isinstance(value, TensorSpec):
        return _spec_parts(value)
    if isinstance(value, torch.optim.Optimizer):
        return _optimizer_parts(value)
    if isinstance(value, nn.Module):
        return _module_parts(value)
    is_searched = _may_hold_tensors(type(value))  # type: ignore[arg-type]
    if isinstance(value, Mapping) and (isinstance(value, dict) or is_searched):
        return [(_subscript(key), item) for key, item in list(value.items())]
    if isinstance(value, list | tuple | set | frozenset | collections.deque):
        return _items(value)
    if isinstance(value, types.MethodType):
        return [(".__self__", value.__self__)]
    return _attributes(value) if is_searched else ()


def _subscript(key: object) -> str:
    return f'["{key}"]' if isinstance(key, str) else f"[{key!r}]" if isinstance(key, int | tuple) else "[*]"


def _items(sequence: Any) -> list[tuple[str, Any]]:
    listed = len(sequence) <= _LONGEST_LISTED and not isinstance(sequence, set | frozenset)
    return [(f"[{index if listed else '*'}]", item) for index, item in enumerate(list(sequence))]


def _attributes(owner: object, skipped: tuple[str, ...] = ()) -> list[tuple[str, Any]]:
    held = dict(getattr(owner, "__dict__", {}))
    for slot in _slots(type(owner)):  # type: ignore[arg-type]
        with contextlib.suppress(AttributeError):  # it is not set
            held[slot.__name__] = slot.__get__(owner)
    return [(f".{name}", value) for name, value in held.items() if name not in skipped]


@functools.lru_cache(maxsize=1024)
def _slots(cls: type) -> list[types.MemberDescriptorType]:
    members = (member for base in cls.__mro__ if "__slots__" in vars(base) for member in vars(base).values())
    return [member for member in members if isinstance(member, types.MemberDescriptorType)]


def _spec_parts(spec: Any) -> list[tuple[str, Any]]:
    parts = vars(spec).get("_specs")
    if isinstance(parts, dict):
        return [(_subscript(key), part) for key, part in parts.items()]
    return [(".mask", vars(spec).get("mask"))] if parts is None or not isinstance(spec, Composite) else _items(parts)


def _optimizer_parts(optimizer: torch.optim.Optimizer) -> Iterator[tuple[str, Any]]:
    """State is numbered as in the optimizer's state dict."""
    yield ".param_groups", optimizer.param_groups
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    for number, parameter in enumerate(parameters):
        yield f".state[{number}]", optimizer.state.get(parameter)


def _module_parts(module: nn.Module) -> Iterator[tuple[str, Any]]:
    skipped: tuple[str, ...] = (*_MODULE_TABLES, *_BACK_REFERENCES)
    if instance_of(module, "torchrl.envs.common", "EnvBase"):
        skipped += ("_input_spec", "_output_spec", "_cache", "meta_data", "_meta_data")
        for name in _ENV_SPECS:
            with contextlib.suppress(Exception):  # a transform that is not initialised has no specs yet
                yield f".full_{name}", getattr(module, f"full_{name}")
    for table in _MODULE_TABLES:
        yield from ((f".{name}", value) for name, value in vars(module).get(table, {}).items())
    yield from _attributes(module, skipped)


@functools.lru_cache(maxsize=1024)
def _may_hold_tensors(cls: type) -> bool:
    """True of the user's classes and of torch's family. Other libraries, such as simulators, are not searched."""
    if issubclass(cls, type | types.ModuleType | types.FunctionType):
        return False
    for base in cls.__mro__:
        if base is types.SimpleNamespace or base.__module__.partition(".")[0] in _LIBRARIES_WITH_TENSORS:
            return True
    filename = getattr(sys.modules.get(cls.__module__), "__file__", None)
    return library_path(filename) is None if filename else cls.__module__ not in sys.builtin_module_names
