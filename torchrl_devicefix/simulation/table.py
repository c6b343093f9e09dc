"""Making the objects of a saved progress's table, and finding those that it refers to."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from torchrl_devicefix.simulation import making, memory
from torchrl_devicefix.simulation.digests import checksum_of
from torchrl_devicefix.simulation.kinds import SIMPLE, Kind, kind_of
from torchrl_devicefix.simulation.members import WITH_NAMES, Members, members
from torchrl_devicefix.simulation.names import Name
from torchrl_devicefix.simulation.nodes import GONE, Node
from torchrl_devicefix.simulation.set_up import SetUp
from torchrl_devicefix.simulation.streams import new_stream
from torchrl_devicefix.state.classes import find_class
from torchrl_devicefix.workers.gym_layers import name_in_states

# Where memory from the saved device of this name goes.
Placement = Callable[[str], Any]


class Table:
    """All that the codes lead to is found before anything is written.

    Attributes:
        nodes: By index, the entries that are objects of the set-up.
        blanks: The new objects that can be changed, each with the codes of its members, which are yet to be set.
    """

    def __init__(self, set_up: SetUp, entries: list[Any], codes: Iterable[Any], place: Placement) -> None:
        self.nodes: dict[int, Node] = {}
        self.blanks: list[tuple[Any, int, list[Any]]] = []
        self.devices: dict[int, Any] = {}
        self._set_up, self._entries, self._place = set_up, entries, place
        self._objects: dict[int, Any] = {}
        self._members: dict[int, Members] = {}
        self._starts: dict[int, int] = {}
        self._classes = {type(node.get()) for node in set_up.nodes.values() if node.kind is Kind.OBJECT}
        self._names = functools.cache(set_up.names.read)
        self._class_named = functools.cache(self._find_class)
        for index in sorted(self._reached(codes)):
            self._prepare(index, *entries[index])

    def value(self, code: Any) -> Any:
        if type(code) in SIMPLE:
            return code
        (index,) = code
        if index not in self._objects:
            self._objects[index] = self._made(index, *self._entries[index])
        if self._objects[index] is GONE:
            raise ValueError(
                f"its {self.nodes[index].label} is gone, and was too large to be kept; load into a new env"
            )
        return self._objects[index]

    def target(self, code: Any) -> Any:
        """What a change is written into, which the loading env must hold."""
        if self._entries[code[0]][0] not in ("place", "member"):
            raise ValueError("it changes an object that is not of the env")
        return self.value(code)

    def members(self, obj: Any, kind: Kind, length: int, codes: list[Any]) -> Members:
        values = codes if SIMPLE.issuperset(map(type, codes)) else list(map(self.value, codes))
        pairs = list(zip(values[length::2], values[length + 1 :: 2], strict=True))
        if kind in WITH_NAMES and any(making.replaces_a_method(obj, kind, *pair) for pair in pairs):
            raise ValueError(f"it would replace a method of a {type(obj).__name__}")
        return dict(itertools.chain(enumerate(values[:length]), pairs))

    def suggest_device(self, code: Any, device: Any) -> None:
        """A tensor goes where the one that it replaces is."""
        if type(code) is list and self._entries[code[0]][0] == "tensor":
            self.devices.setdefault(self._entries[code[0]][2][0][0], device)

    def _reached(self, codes: Iterable[Any]) -> set[int]:
        reached, pending = set(), list(codes)
        while pending:
            if type(code := pending.pop()) is list and code[0] not in reached:
                reached.add(code[0])
                pending += self._entries[code[0]][2]
        return reached

    def _prepare(self, index: int, tag: str, detail: Any, codes: list[Any]) -> None:
        if tag == "place":
            parent = self.nodes[codes[0][0]] if codes else None
            held = self._set_up.roots.get(detail[0]) if parent is None else _follow(parent.members or {}, detail[0])
            if (node := self._set_up.held_node(held)) is None or name_in_states(node.cls) != detail[1]:
                label = detail[0] if parent is None else parent.label_of(detail[0])
                raise ValueError(f"its {label} was a {detail[1]}, and this env was set up without one there")
            self.nodes[index], self._objects[index] = node, node.get()
        elif tag == "member":
            if (parent_index := codes[0][0]) not in self._members:
                self._members[parent_index] = members(holder := self.value(codes[0]), kind_of(holder))
            self._objects[index] = held = _follow(self._members[parent_index], detail[0])
            if type(held).__name__ != detail[1]:
                holder = type(self.value(codes[0])).__name__
                raise ValueError(f"it refers to a {detail[1]} at {detail[0]!r} of a {holder}, which this env lacks")
        elif tag == "objects":
            if math.prod(detail) != len(codes):
                raise ValueError("an array of objects is damaged")
            self._objects[index] = np.empty(detail, object)
            self.blanks.append((self._objects[index], len(codes), codes))
        elif tag == "name":
            if (named := self._names().get(detail)) is None:
                raise ValueError(f"it holds {'.'.join(map(str, detail))}, which is not defined here")
            self._objects[index] = named
        elif tag == "object" and detail[3] and self._is_still(*detail[3]):
            self._objects[index] = self._names()[detail[3][0]]
        elif tag == "object" and not issubclass(
            cls := self._class_named(detail[0], making.can_be_made), tuple | frozenset
        ):
            self._objects[index] = making.blank(cls, detail[2])
            self.blanks.append((self._objects[index], detail[1], codes))

    def _made(self, index: int, tag: str, detail: Any, codes: list[Any]) -> Any:
        """What cannot be changed once it is made."""
        values = list(map(self.value, codes))
        match tag, detail:
            case "value", value:
                return value
            case "object", (name, *_):
                cls = self._class_named(name, making.can_be_made)
                return (tuple if issubclass(cls, tuple) else frozenset).__new__(cls, values)
            case "class", name:
                return self._class_named(name, making.can_be_named)
            case "method", str(name) if making.is_method_of(values[0], name):
                return getattr(values[0], name)
            case "partial", _:
                # The constructor would copy the keywords, which are yet to be filled.
                (partial := functools.partial(print)).__setstate__(tuple(values))  # type: ignore[attr-defined]
                return partial
            case "attributes", _ if kind_of(values[0]) is Kind.OBJECT:
                return object.__getattribute__(values[0], "__dict__")
            case "record", _ if isinstance(values[0], np.ndarray):
                return values[0][()]
            case "stream", (state, device):
                return new_stream(state, "cpu" if isinstance(state, dict | tuple) else self._place(device))
            case "engine", (name, field) if engine := self._set_up.engines().get(name):
                return engine.arrays()[field]
            case "array", (bytes(data), dtype, shape, strides) if math.prod(shape) * dtype.itemsize == len(data):
                return _array_on(data, 0, dtype, shape, strides).copy("K")
            case "span", (bytes(data), int(start), device):
                self._starts[index] = start
                if device is None:
                    return np.frombuffer(data, np.uint8).copy()
                return memory.new_storage(data, self.devices.get(index) or self._place(device))
            case "view", (offset, dtype, shape, strides, writeable):
                view = _array_on(
                    _lent_bytes(values[0]), offset - self._starts.get(codes[0][0], 0), dtype, shape, strides
                )
                view.flags.writeable = view.flags.writeable and writeable
                return view
            case "part", (offset, size):
                import torch

                return torch.from_numpy(_lent_bytes(values[0])[offset : offset + size]).untyped_storage()
            case "tensor", (layout, requires_grad, is_parameter):
                import torch

                tensor = memory.as_tensor(values[0], layout, self._starts.get(codes[0][0], 0))
                tensor = (
                    torch.nn.Parameter(tensor, requires_grad) if is_parameter else tensor.requires_grad_(requires_grad)
                )
                tensor.grad = values[1]
                if values[2] is not None:
                    tensor.__dict__ = values[2]
                return tensor
        raise ValueError(f"an entry of the kind {tag!r} is damaged")

    def _is_still(self, name: Name, checksum: int) -> bool:
        """A module's object that has changed is no constant, and the saved one is made instead."""
        return name in self._names() and checksum_of(self._names()[name]) == checksum

    def _find_class(self, name: tuple[str, str], fits: Callable[[type], bool]) -> Any:
        """A function may have defined several of one name, and the env's own is then meant."""
        found = find_class(name, lambda cls: cls in self._classes and fits(cls)) if "<locals>" in name[1] else None
        if (found := found or find_class(name, fits)) is None:
            raise ValueError(f"it holds a {'.'.join(name)}, which is not imported here or is no plain Python class")
        return found


def _follow(own: Mapping[Any, Any], step: Any) -> Any:
    if type(step) is not tuple:
        return own.get(step)
    return next(itertools.islice(own if step[0] == "key" else own.values(), step[1], None), None)


def _lent_bytes(base: Any) -> np.ndarray:
    """They keep the base alive."""
    if kind_of(base) not in (Kind.MEMORY, Kind.VIEW):
        raise ValueError("a view's base is no memory")
    return memory.bytes_of(base) if isinstance(base, np.ndarray) else memory.as_tensor(base).numpy()


def _array_on(buffer: Any, offset: int, dtype: np.dtype[Any], shape: Any, strides: Any) -> np.ndarray:
    if dtype.hasobject:
        raise ValueError("an array's bytes would be taken for addresses")
    return np.ndarray(shape, dtype, buffer, offset, strides) if math.prod(shape) else np.empty(shape, dtype)
