"""An env's set-up: the env as built, with what the script sets before the first step. All else is progress.

Until that step, each reset is watched. What changes inside one is progress, and what changes between two is set-up.
Small things are kept as shallow copies, and large ones as digests.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from torchrl_devicefix.simulation import libraries, memory, resources
from torchrl_devicefix.simulation.digests import MOST_BYTES, MOST_NODES, Digest, Pass, TooLargeError, is_bulk
from torchrl_devicefix.simulation.engines import Engine, engines_in
from torchrl_devicefix.simulation.kinds import SIMPLE, UNWATCHED, Kind, kind_of, traits_of
from torchrl_devicefix.simulation.members import WITH_NAMES, Members, members
from torchrl_devicefix.simulation.mujoco_model import ModelSetUp
from torchrl_devicefix.simulation.names import Names
from torchrl_devicefix.simulation.nodes import GONE, Node, changed_keys, is_reordered
from torchrl_devicefix.state.classes import is_a
from torchrl_devicefix.workers.gym_layers import name_in_states

# Arrays are copied up to this size each and in all. Tiny ones always are.
_LARGEST_COPY, _ALL_COPIES, _TINY = 1 << 16, 1 << 20, 1 << 10
_COPIES_ONCE_SAVED = 8 << 20
_LEAVES = frozenset((Kind.CONSTANT, Kind.ELSEWHERE, *UNWATCHED))


class Root(NamedTuple):
    """A layer of an env, and its attributes that lead to other layers or hold nothing of the simulation."""

    obj: Any
    left_out: Collection[str] = ()
    kind: Kind | None = None


class SetUp:
    """Made at an env's first reset, step, save or load.

    Args:
        roots: The layers by name, the innermost first.
        owner: The object on which this is kept, which is held weakly.
    """

    def __init__(self, roots: Mapping[str, Root], owner: object = None) -> None:
        self.nodes: dict[int, Node] = {}
        self.roots: dict[str, Node] = {}
        self.models: dict[str, ModelSetUp] = {}
        self._copied = self._bytes = 0
        self._large: list[Node] = []
        self._pending: deque[Node] = deque()
        self._engine_holders: dict[Node, None] = {}
        self._seen: dict[Node, Any] = {}  # what the last watched call left, where that is not the set-up
        for name, (obj, left_out, kind) in roots.items():
            node = self.roots[name] = self._new_node(obj, kind or kind_of(obj))
            node.left_out = left_out
            if obj is owner:
                node.hold_weakly()
        for name, node in list(self.roots.items()):
            for cls in node.cls.__mro__:
                if not libraries.is_library(cls) and id(cls) not in self.nodes and node.kind is Kind.OBJECT:
                    self.roots[f"{name}:{cls.__name__}"] = self._new_node(cls, Kind.CLASS)
        self.names = Names(node.get() for node in self.roots.values() if node.kind is Kind.CLASS)
        self._take_pending()
        self._name_places()
        self.models = {name: ModelSetUp(own.model) for name, own in self.engines().items() if own and own.model}

    def take_edits(self) -> None:
        """What has changed since the last watched call is the script's doing."""
        edited = False
        for node in list(self.nodes.values()):
            if node.members is not None:
                node.cls = node.cls if node.has_its_class() else type(node.get())
                now, seen = node.read(), self._seen.get(node, node.members)
                if (keys := changed_keys(seen, now)) and node.get() is not GONE:
                    self._take_members(node, now, keys)
                    self._seen[node], edited = self._with_stand_ins(now), True
            elif _is_cheap(node) and (content := _cheap_content(node)) != self._seen.get(node, node.content):
                node.content = self._seen[node] = content
        if edited:
            self._take_pending()
            self._name_places()
        for name, model in self._models():
            self.models[name].take_edits(model)

    def note_progress(self, with_large: bool) -> None:
        """What has changed since ``take_edits`` is the env's doing."""
        self._seen = {}
        for node in self.nodes.values():
            if node.members is not None:
                if changed_keys(node.members, now := node.read()):
                    self._seen[node] = self._with_stand_ins(now)
                    self._note_engines(node, now)
            elif _is_cheap(node):
                self._seen[node] = _cheap_content(node)
        for name, model in self._models():
            self.models[name].note_progress(model)
        if with_large:
            self.read_large(as_set_up=False)

    def read_large(self, as_set_up: bool) -> None:
        for node, digest, has_changed in self._large_digests():
            if (as_set_up or node.content is None) and not node.is_progress:
                node.content, node.copy = digest, None if has_changed else node.copy
            elif has_changed:
                node.is_progress = True
        for name, model in self._models():
            self.models[name].read_large(model, as_set_up)

    def let_go_of_dropped(self) -> None:
        """Holders come first, so that a view goes before its base."""
        for node in self._large:
            node.let_go_if_dropped()

    def forget_seen(self) -> None:
        """For the start of a watched call, which may drop what the last one made."""
        self._seen = {}

    def end(self) -> None:
        self.forget_seen()
        for model in self.models.values():
            model.end()

    def changed_leaves(self) -> set[Node]:
        """Those whose memory or contents differ from the set-up's. Some of the others are copied, for a way back."""
        changed = {node for node, _, has_changed in self._large_digests() if has_changed}
        room = _COPIES_ONCE_SAVED
        for node in self.nodes.values():
            if node.is_progress or (_is_cheap(node) and (_cheap_content(node) != node.content or _writes_unseen(node))):
                changed.add(node)
            elif node.kind is Kind.MEMORY and type(node.content) is Digest and node not in changed:
                own = node.get()
                if own is not GONE and (size := memory.size_of(own)) <= room:
                    node.copy, room = node.copy or memory.bytes_of(own).tobytes(), room - size
        return changed

    def changed_members(self) -> Iterator[tuple[Node, Members, list[Any]]]:
        """Each object whose members differ from the set-up's, with those and the keys that differ."""
        for node in self.nodes.values():
            if node.members is not None and node.get() is not GONE:
                keys = changed_keys(node.members, now := node.read())
                if keys or not node.has_its_class() or (node.kind is Kind.MAPPING and is_reordered(node.members, now)):
                    yield node, now, keys

    def engines(self) -> dict[str, Engine | None]:
        """Those that the set-up's objects hold now, by the first place of each."""
        found: dict[int, tuple[str, Engine | None]] = {}
        for node in self._engine_holders:
            for key, core, engine in engines_in(node.get(), node.read()):
                if id(core) not in found or found[id(core)][1] is None:
                    found[id(core)] = self.path_of(node, key), engine
        return dict(found.values())

    def find_engines(self) -> None:
        """Also those that the env has made since it was set up."""
        for node in self.nodes.values():
            if node.members is not None:
                self._note_engines(node, node.read())

    def known_ids(self) -> set[int]:
        """Another object may have taken the id of one that is gone."""
        return {key for key, node in self.nodes.items() if node.get() is not GONE}

    def node_of(self, value: Any) -> Node | None:
        node = self.nodes.get(id(value))
        return node if node is not None and node.get() is value else None

    def held_node(self, member: Any) -> Node | None:
        """The node of a value in a node's members."""
        return member if type(member) is Node else None if type(member) in SIMPLE else self.nodes.get(id(member))

    def path_of(self, node: Node | None, key: Any) -> str:
        steps = [key]
        while node is not None:
            steps.append(node.step)
            node = node.parent
        return ".".join(map(str, reversed(steps)))

    def _models(self) -> Iterator[tuple[str, Any]]:
        engines = self.engines() if self.models else {}
        return ((name, own.model) for name, own in engines.items() if name in self.models and own and own.model)

    def _large_digests(self) -> list[tuple[Node, Digest, bool]]:
        """Of each large leaf that the env still holds, with whether it has changed."""
        self.let_go_of_dropped()
        reading, found = Pass(self.known_ids()), dict[int, tuple[Node, Digest, bool]]()
        for node in self.nodes.values():
            if node.is_large and node.members is None and not _is_cheap(node) and (obj := node.get()) is not GONE:
                digest = reading.digest(obj, node.kind)
                relied_on = (found[own][2] for own in reading.relies_on.get(node.id, ()) if own in found)
                found[node.id] = node, digest, node.is_progress or digest != node.content or any(relied_on)
        return list(found.values())

    def _new_node(self, obj: Any, kind: Kind) -> Node:
        if (gone := self.nodes.get(id(obj))) is not None:
            gone.id = -id(gone)
            self.nodes[gone.id] = gone
        node = self.nodes[id(obj)] = Node(obj, kind)
        if kind is Kind.MEMORY:
            size, is_host = memory.size_of(obj), memory.device_of(obj) == "cpu"
            self._bytes += size if is_host and not memory.is_read_only_file(obj) else 0
            if self._bytes > MOST_BYTES:
                raise TooLargeError
            node.is_large = size > _TINY and (size > _LARGEST_COPY or self._copied + size > _ALL_COPIES)
            node.is_large |= memory.is_mapped(obj)
            if node.is_large and not isinstance(obj, np.ndarray):
                node.hold_weakly()
            elif is_host and not node.is_large:
                node.content, self._copied = memory.bytes_of(obj).tobytes(), self._copied + size
        elif kind is Kind.OPAQUE or is_bulk(obj, kind):
            node.is_large = True
        elif kind not in _LEAVES and (kind is not Kind.STREAM or members(obj, kind)):
            node.is_large = len(self.nodes) > MOST_NODES and kind not in (
                Kind.TENSOR,
                Kind.VIEW,
                Kind.DECLARED,
                Kind.STREAM,
            )
            if not node.is_large:
                self._pending.append(node)
        return node

    def _take_pending(self) -> None:
        new = []
        while self._pending:
            new.append(node := self._pending.popleft())
            node.members, now = {}, node.read()
            self._take_members(node, now, list(now))
        for node in new:  # a large array would stay alive through a view of it
            if (
                node.kind in (Kind.VIEW, Kind.TENSOR)
                and node.members
                and type(next(iter(node.members.values()))) is Node
            ):
                node.is_large = True
                for holder in node.holders:
                    holder.members = {
                        key: node if value is node.get() else value for key, value in (holder.members or {}).items()
                    }

    def _take_members(self, node: Node, now: Members, keys: list[Any]) -> None:
        assert node.members is not None
        if node.kind is Kind.SEQUENCE:  # the positions of its items mean nothing apart
            node.members, keys = {}, list(now)
        never = traits_of(node.cls).always_progress if node.kind in WITH_NAMES else ()
        for key in keys:
            if key not in now or key in never:
                node.members.pop(key, None)
            else:
                node.members[key] = now[key] if type(now[key]) in SIMPLE else self._held(node, now[key])
                if type(key) not in SIMPLE:
                    self._held(node, key)

    def _held(self, holder: Node, value: Any) -> Any:
        if (kind := kind_of(value)) is Kind.VALUE:
            return value
        node = self.node_of(value) or self._new_node(value, kind)
        if kind is Kind.ENGINE:
            self._engine_holders[holder] = None
        if holder not in node.holders[-1:] and kind in (Kind.VIEW, Kind.TENSOR, Kind.MEMORY):
            node.holders.append(holder)
        if kind is Kind.MEMORY and node.content is None and memory.device_of(value) != "cpu":
            node.content = _version(holder)
        return node if node.stands_in else value

    def _with_stand_ins(self, now: Members) -> Members:
        nodes = ((key, value, self.nodes.get(id(value))) for key, value in now.items())
        return {
            key: value if node is None or not node.stands_in or node.get() is not value else node
            for key, value, node in nodes
        }

    def _note_engines(self, node: Node, now: Members) -> None:
        if any(type(value) not in SIMPLE and kind_of(value) is Kind.ENGINE for value in now.values()):
            self._engine_holders[node] = None

    def _name_places(self) -> None:
        """Each node gets the shortest way to it, and those that the script has dropped are forgotten."""
        reached: dict[int, Node] = {}
        queue, sets = deque[Node](), deque[Node]()  # the order in a set differs from process to process
        for name, node in self.roots.items():
            if node.id not in reached:
                own = node.get().__name__ if node.kind is Kind.CLASS else name_in_states(node.cls)
                node.parent, node.step, node.layer, node.label = None, name, name.partition(":")[0], own
                reached[node.id] = node
                queue.append(node)
        while queue or sets:
            holder = (queue or sets).popleft()
            for step, key, value in steps_of(holder.members or {}):
                if (child := self.held_node(value)) is not None and child.id not in reached:
                    child.parent, child.step, child.layer, child.label = (
                        holder,
                        step,
                        holder.layer,
                        holder.label_of(key),
                    )
                    reached[child.id] = child
                    (sets if issubclass(child.cls, set | frozenset) else queue).append(child)
        self.nodes = reached
        resources.release(reached.values(), self.roots.values(), self.held_node)
        self._large = [node for node in reached.values() if node.is_large]
        self._engine_holders = {node: None for node in reached.values() if node in self._engine_holders}


def steps_of(own: Members) -> Iterator[tuple[Any, Any, Any]]:
    """Each object among the keys and the values, with the step that leads to it and its key."""
    for position, (key, value) in enumerate(own.items()):
        if type(key) not in SIMPLE:
            yield ("key", position), key, key
        if type(value) not in SIMPLE:
            yield key if type(key) in SIMPLE else ("value", position), key, value


def _is_cheap(node: Node) -> bool:
    return type(node.content) in (bytes, int)


def _cheap_content(node: Node) -> Any:
    """A copy of a small array. A device's memory is not read: the version of its tensor stands for it."""
    if type(node.content) is int:
        return _version(node.holders[0])
    return memory.bytes_of(node.get()).tobytes()


def _writes_unseen(node: Node) -> bool:
    """Inference tensors have no version, and BatchNorm's kernels do not raise that of its running statistics."""
    buffers = node.parent and node.parent.parent
    if type(node.content) is not int or buffers is None or buffers.parent is None or buffers.step != "_buffers":
        return node.content == -1
    return is_a(buffers.parent.get(), "torch.nn.modules.batchnorm", "_NormBase")


def _version(holder: Node) -> int:
    tensor = holder.get()
    return -1 if holder.kind is not Kind.TENSOR or tensor is GONE or tensor.is_inference() else tensor._version
