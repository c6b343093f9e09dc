"""An env's progress as data: what has changed in the objects of its set-up, and a table of the objects that are new.

A *code* is a simple value, or ``[index]`` for an entry of the table. An *entry* is ``(tag, detail, codes)``. An object
of the set-up is an entry that says where to find it, so aliases and cycles hold. ``docs/formats.md`` lists the tags.
"""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Collection, Iterable
from types import FunctionType
from typing import Any

import numpy as np

from torchrl_devicefix.simulation import making, memory
from torchrl_devicefix.simulation.digests import Digest, checksum_of, interior
from torchrl_devicefix.simulation.kinds import SIMPLE, UNWATCHED, Kind, kind_of, undeclared_kind_of
from torchrl_devicefix.simulation.members import ATTRIBUTES, WITH_NAMES, Members, has_hooks, members
from torchrl_devicefix.simulation.nodes import GONE, Node, is_reordered
from torchrl_devicefix.simulation.set_up import SetUp, steps_of
from torchrl_devicefix.simulation.streams import device_of, stream_state
from torchrl_devicefix.state import codec
from torchrl_devicefix.state.classes import class_name, find_class, imported
from torchrl_devicefix.workers.gym_layers import name_in_states

_WRITABLE = frozenset((*WITH_NAMES, Kind.MAPPING, Kind.SEQUENCE, Kind.CELL, Kind.TENSOR))
_ALIGNMENT = 64


class UnsavableError(Exception):
    """Its text names the attribute."""


class Survey:
    """What has changed in an env, read once for any number of writers.

    Attributes:
        within: By id, each object inside a bulk that has not changed, and its holder.
    """

    def __init__(self, set_up: SetUp) -> None:
        self.set_up, self.leaves, self.members = set_up, set_up.changed_leaves(), list(set_up.changed_members())
        self.within: dict[int, Any] = {}
        self.has_sets = False
        self.names = {id(value): (name, value) for name, value in reversed(set_up.names.read().items())}
        known = set_up.known_ids()
        for node in set_up.nodes.values():
            if _is_bulk(node) and node not in self.leaves and (bulk := node.get()) is not GONE:
                for value, _, holder in interior(bulk, known):
                    self.within[id(value)] = holder
                    self.has_sets = self.has_sets or type(value) in (set, frozenset)
                known |= self.within.keys()


class Writer:
    """Raises ``UnsavableError`` for what cannot be saved and may have changed.

    Args:
        survey: What has changed.
        layers: Those whose progress is wanted.
        is_rebuilt: A load repeats the reset that began the episode, which makes the functions and the models anew.
    """

    def __init__(self, survey: Survey, layers: Collection[str], is_rebuilt: bool = False) -> None:
        self.entries: list[Any] = []
        self.changes: list[tuple[str, Any, tuple[str, Any, list[Any]]]] = []
        self.replaced: dict[Node, Collection[Any] | None] = {}
        self._set_up, self._within, self._label, self._layer = survey.set_up, survey.within, "", ""
        self._names = survey.names
        self._indices: dict[int, tuple[int, Any]] = {}
        self._places: dict[Node, int] = {}
        self._steps: dict[int, dict[int, Any]] = {}
        self._queue: deque[tuple[int, Any]] = deque()
        self._memory: dict[int, tuple[int, Any]] = {}
        self._spans: dict[int, tuple[int, int]] = {}
        changed = [own for own in survey.members if own[0].layer in layers]
        self._rebuilt = self._find_rebuilt(changed) if is_rebuilt else {}
        for node, now, keys in changed:
            self._write_members(node, now, keys)
        for node in self._set_up.nodes.values():
            if node.layer in layers:
                self._write_leaf(node, node in survey.leaves)
        self._link_attributes()
        self._write_memory()

    def _write_members(self, node: Node, now: Members, keys: list[Any]) -> None:
        self._layer, self._label, old = node.layer, node.label, node.members or {}
        if not node.has_its_class():
            raise UnsavableError(f"{node.label} has changed its class, which cannot be saved")
        if node.kind not in _WRITABLE:
            raise self._unsavable(node.get())
        if node.kind is Kind.SEQUENCE:
            return self._note_change(node, None, "whole", *self._packed(node.get(), node.kind, now))
        codes = []
        for key in keys:
            self._label = node.label_of(key)
            if key in now:
                self._check_name(node.get(), node.kind, key, now[key])
                codes += self._finished([key, now[key]])
        removed = [key for key in keys if key not in now]
        order = list(now) if node.kind is Kind.MAPPING and is_reordered(old, now) else []
        return self._note_change(
            node, keys, "members", (len(codes), len(removed)), codes + self._finished(removed + order)
        )

    def _write_leaf(self, node: Node, has_changed: bool) -> None:
        self._layer, self._label = node.layer, node.label
        if node.kind in UNWATCHED:
            return
        if (obj := node.get()) is GONE:
            self._note_change(node, None, "gone", None, [])
        elif node.kind is Kind.STREAM:
            self._note_change(node, None, "stream", stream_state(obj), [])
        elif node.kind is Kind.DECLARED:
            self._note_change(node, self.replaced.get(node, ()), "declared", self._declared(obj), [])
        elif isinstance(node.content, Digest) and node.content.unseen:
            raise UnsavableError(
                f"{node.label} holds a {node.content.unseen}, which cannot be saved and may have changed"
            )
        elif node.kind is Kind.ELSEWHERE or (has_changed and node.kind not in (Kind.MEMORY, *_WRITABLE)):
            raise self._unsavable(obj, has_changed)
        elif has_changed and node.kind is Kind.MEMORY:
            self._note_change(node, None, "bytes", memory.bytes_of(obj).tobytes(), [])
        elif has_changed:
            self._note_change(node, None, "whole", *self._packed(obj, node.kind, node.read()))

    def _declared(self, obj: Any) -> bytes:
        try:
            state = obj.get_simulation_state()
            if isinstance(state, dict) and state.get("needs_reset") is True:  # a torchrl env within this one
                raise NotImplementedError(state.get("reason"))
            return codec.dumps(state)
        except (NotImplementedError, codec.NotPlainError) as error:
            raise UnsavableError(f"{self._label}.get_simulation_state() gave no state: {error}") from error

    def _note_change(self, node: Node, keys: Collection[Any] | None, *change: Any) -> None:
        self._finished(())
        self.replaced[node] = None if keys is None else dict.fromkeys(keys)
        self.changes.append((node.layer, [self._place(node)], change))

    def _finished(self, values: Iterable[Any]) -> list[Any]:
        """Their codes, once all that they lead to is in the table."""
        codes = list(map(self._code, values))
        while self._queue:
            index, value = self._queue.popleft()
            self.entries[index] = self._entry(value, index)
        return codes

    def _code(self, value: Any, is_viewed: bool = False) -> Any:
        if type(value) in SIMPLE:
            return value
        if id(value) not in self._indices:
            if (node := self._set_up.node_of(value)) is not None:
                return [self._place(node)]
            if id(value) in self._within or id(value) in self._rebuilt:
                return [self._member(value)]
            if isinstance(value, np.ndarray) and type(value) not in (np.ndarray, np.memmap) and not is_viewed:
                raise self._unsavable(value)
            self._indices[id(value)] = len(self.entries), value
            self._queue.append((len(self.entries), value))
            self.entries.append(None)
        if not is_viewed and kind_of(value) is Kind.MEMORY:
            self._spans[id(value)] = 0, memory.size_of(value)
        return [self._indices[id(value)][0]]

    def _place(self, node: Node) -> int:
        way: list[Node] = []
        own: Node | None = node
        while own is not None and own not in self._places:
            way.append(own)
            own = own.parent
        for own in reversed(way):
            self._places[own] = len(self.entries)
            self.entries.append(
                ("place", (own.step, name_in_states(own.cls)), [[self._places[own.parent]]] if own.parent else [])
            )
        return self._places[node]

    def _member(self, value: Any) -> int:
        """An entry for what the loading env holds at the same place."""
        way = [value]
        while id(way[-1]) not in self._indices and self._set_up.node_of(way[-1]) is None:
            way.append(self._within[id(way[-1])] if id(way[-1]) in self._within else self._rebuilt[id(way[-1])])
        for holder, own in zip(way[:0:-1], way[-2::-1], strict=True):
            if id(holder) not in self._steps:
                steps = steps_of(members(holder, kind_of(holder)))
                self._steps[id(holder)] = {id(held): step for step, _, held in steps}
            entry = "member", (self._steps[id(holder)][id(own)], type(own).__name__), [self._code(holder)]
            self._indices[id(own)] = len(self.entries), own
            self.entries.append(entry)
        for own in way[:-1]:
            if id(own) in self._rebuilt and (kind := kind_of(own)) in _WRITABLE:
                change = "whole", *self._packed(own, kind, _watched(members(own, kind), kind))
                self.changes.append((self._layer, self._code(own), change))
        return self._indices[id(value)][0]

    def has_written(self, value: Any) -> bool:
        return id(value) in self._indices

    def _entry(self, value: Any, index: int) -> Any:
        name, _ = self._names.get(id(value), (None, None))
        if (kind := kind_of(value)) not in (Kind.OBJECT, Kind.FROZEN) and name:
            return "name", name, []
        match kind:
            case Kind.VALUE:
                try:
                    codec.dumps(value)
                except codec.NotPlainError:
                    raise self._unsavable(value) from None
                if memory.is_record(value):
                    return "record", None, [self._code(memory.view_of_record(value))]
                return "value", value, []
            case Kind.STREAM if type(value).__module__.partition(".")[0] in ("numpy", "random", "torch"):
                return "stream", (stream_state(value), device_of(value)), []
            case Kind.MEMORY:
                self._memory[id(value)] = index, value
                return None
            case Kind.VIEW:
                return self._view(value, memory.root_of(value))
            case Kind.TENSOR if type(value) in (imported("torch", "Tensor"), imported("torch.nn", "Parameter")):
                own = members(value, kind)
                start, size = value.storage_offset() * value.itemsize, value.itemsize
                self._note_span(own["storage"], start, value.shape, [stride * size for stride in value.stride()], size)
                detail = own["layout"], own["requires_grad"], type(value).__name__ == "Parameter"
                storage = self._code(own["storage"], is_viewed=True)
                return "tensor", detail, [storage, self._code(own["grad"]), self._code(own[ATTRIBUTES])]
            case Kind.SEQUENCE if type(value) is np.ndarray and value.base is None:
                return "objects", value.shape, list(map(self._code, value.flat))
            case Kind.CALLABLE if type(value) is functools.partial:
                return "partial", None, list(map(self._code, members(value, kind).values()))
            case Kind.CALLABLE if _is_method(value):
                return "method", value.__name__, [self._code(value.__self__)]
            case Kind.CONSTANT if isinstance(value, type) and find_class(class_name(value), making.can_be_named):
                return "class", class_name(value), []
        if not making.can_be_made(type(value)) or has_hooks(value):
            raise self._unsavable(value)
        own = members(value, kind := undeclared_kind_of(value))
        if kind is Kind.FROZEN and ATTRIBUTES in own:
            raise self._unsavable(value)
        length, codes = self._packed(value, kind, own)
        maxlen, known_as = value.maxlen if isinstance(value, deque) else None, name and (name, checksum_of(value))
        return "object", (class_name(type(value)), length, maxlen, known_as), codes

    def _packed(self, obj: Any, kind: Kind, own: Members) -> tuple[int, list[Any]]:
        """The number of a sequence's items, and the codes of those, followed by pairs of a key and a value."""
        items, pairs = list[Any](), list[Any]()
        for key, value in own.items():
            if type(key) is int and kind in (Kind.SEQUENCE, Kind.FROZEN):
                items.append(value)
            else:
                self._check_name(obj, kind, key, value)
                pairs += key, value
        return len(items), items + pairs if SIMPLE.issuperset(map(type, items + pairs)) else list(
            map(self._code, items + pairs)
        )

    def _check_name(self, obj: Any, kind: Kind, key: Any, value: Any) -> None:
        if making.replaces_a_method(obj, kind, key, value):
            raise UnsavableError(f"{self._label} replaces the method {key}, which a load never does")

    def _view(self, array: np.ndarray, base: Any) -> Any:
        offset = memory.address_of(array) - memory.address_of(base) if array.size else 0
        self._note_span(base, offset, array.shape, array.strides, array.itemsize)
        detail = offset, array.dtype, array.shape, array.strides, array.flags.writeable
        return "view", detail, [self._code(base, is_viewed=True)]

    def _note_span(self, base: Any, offset: int, shape: Any, strides: Any, itemsize: int) -> None:
        """Of new memory that only views hold, no more is saved than they show."""
        reaches = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)] if all(shape) else []
        start, stop = (
            offset + sum(min(own, 0) for own in reaches),
            offset + sum(max(own, 0) for own in reaches) + itemsize,
        )
        known = self._spans.get(id(base), (start, stop))
        self._spans[id(base)] = min(known[0], start) // _ALIGNMENT * _ALIGNMENT, max(known[1], stop)

    def _link_attributes(self) -> None:
        """A dict that ``vars`` gave is its object's attributes, and no copy of them."""
        of_set_up = (node.get() for node in self._set_up.nodes.values() if node.kind is Kind.OBJECT)
        for obj in (*of_set_up, *(value for _, value in self._indices.values())):
            if type(obj).__dictoffset__ and kind_of(obj) is Kind.OBJECT:
                index, _ = self._indices.get(id(object.__getattribute__(obj, "__dict__")), (None, None))
                if index is not None and self.entries[index][0] == "object":
                    self.entries[index] = "attributes", None, [self._code(obj)]

    def _write_memory(self) -> None:
        """Last, since memory that is lent, as by ``from_numpy`` or by MuJoCo, may lie within any other."""
        lent = self._lent_memory()
        for key, (code, offset) in lent.items():
            index, own = self._memory[key]
            if isinstance(own, np.ndarray):
                self.entries[index] = "view", (offset, own.dtype, own.shape, own.strides, own.flags.writeable), [code]
            else:
                self.entries[index] = "part", (offset, own.nbytes()), [code]
        for key, (index, own) in self._memory.items():
            if key not in lent:
                start, stop = self._spans[key]
                codec.check_size(stop - start)
                if isinstance(own, np.ndarray) and start == 0 and stop >= own.nbytes and own.size:
                    self.entries[index] = (
                        "array",
                        (memory.bytes_of(own).tobytes(), own.dtype, own.shape, own.strides),
                        [],
                    )
                else:
                    device = None if isinstance(own, np.ndarray) else memory.device_of(own)
                    self.entries[index] = "span", (memory.bytes_of(own)[start:stop].tobytes(), start, device), []

    def _lent_memory(self) -> dict[int, tuple[Any, int]]:
        """By id, each new block that lies within another: the code of that one, and the offset."""
        new = [own for _, own in self._memory.values() if memory.device_of(own) == "cpu" and memory.size_of(own)]
        if all(map(memory.owns_its_bytes, new)):
            return {}
        engines = {name: engine.arrays() for name, engine in self._set_up.engines().items() if engine}
        of_set_up = (node.get() for node in self._set_up.nodes.values() if node.kind is Kind.MEMORY)
        blocks: list[tuple[Any, Any]] = [
            *(((name, field), array) for name, own in engines.items() for field, array in own.items()),
            *((None, own) for own in of_set_up if own is not GONE and memory.device_of(own) == "cpu"),
            *(
                (None, own)
                for own in sorted(new, key=lambda own: (not memory.owns_its_bytes(own), isinstance(own, np.ndarray)))
            ),
        ]
        lent, lender, end = {}, blocks[0], 0
        for place, own in sorted(blocks, key=lambda block: (memory.address_of(block[1]), -memory.size_of(block[1]))):
            if (stop := memory.address_of(own) + memory.size_of(own)) > end:
                lender, end = (place, own), stop
            elif place is None and id(own) in self._memory:
                if lender[0] is not None:
                    self.entries.append(("engine", lender[0], []))
                code = self._code(lender[1]) if lender[0] is None else [len(self.entries) - 1]
                lent[id(own)] = code, memory.address_of(own) - memory.address_of(lender[1])
        return lent

    def _find_rebuilt(self, changed: list[tuple[Node, Members, list[Any]]]) -> dict[int, Any]:
        """By id, the first holder of each new object that leads to code, a model or a renderer."""
        holders: dict[int, list[Any]] = {}
        queue = deque((node.get(), {key: now[key] for key in keys if key in now}) for node, now, keys in changed)
        pending = []
        while queue:
            holder, own = queue.popleft()
            for _, _, value in steps_of(own):
                if (kind := kind_of(value)) is Kind.VALUE or self._set_up.node_of(value) or id(value) in self._within:
                    continue
                if id(value) not in holders:
                    queue.append((value, members(value, kind)))
                    if kind in (Kind.CALLABLE, Kind.CELL, Kind.CONSTANT, *UNWATCHED):
                        pending.append(value)
                holders.setdefault(id(value), []).append(holder)
        found: dict[int, Any] = {}
        while pending:
            if id(value := pending.pop()) in holders and id(value) not in found:
                found[id(value)] = holders[id(value)][0]
                pending += holders[id(value)]
        return found

    def _unsavable(self, value: Any, has_changed: bool = True) -> UnsavableError:
        what = "function" if isinstance(value, FunctionType) else type(value).__name__
        return UnsavableError(
            f"{self._label} holds a {what}, which cannot be saved and {'has' if has_changed else 'may have'} changed"
        )


def _is_bulk(node: Node) -> bool:
    return node.is_large and node.members is None and node.kind not in (Kind.MEMORY, Kind.OPAQUE)


def _is_method(code: Any) -> bool:
    owner, name = getattr(code, "__self__", None), getattr(code, "__name__", "__")
    return owner is not None and making.is_method_of(owner, name) and getattr(owner, name) == code


def _watched(own: Members, kind: Kind) -> Members:
    return {key: value for key, value in own.items() if kind not in WITH_NAMES or kind_of(value) not in UNWATCHED}
