"""A set-up as a checksum for each attribute, by which a load tells where two of them differ."""

from __future__ import annotations

import zlib
from collections import deque
from collections.abc import Collection, Mapping
from typing import Any

from torchrl_devicefix.simulation import libraries, memory
from torchrl_devicefix.simulation.digests import Digest, Pass
from torchrl_devicefix.simulation.kinds import UNWATCHED, Kind
from torchrl_devicefix.simulation.members import LAYOUT, WITH_NAMES
from torchrl_devicefix.simulation.nodes import GONE, Node
from torchrl_devicefix.simulation.set_up import SetUp

# By layer and by the name of the attribute.
Description = dict[str, dict[str, int]]
# The keys of each node that the saved progress replaces, or None for all that it holds.
Replaced = Mapping[Node, Collection[Any] | None]


def describe(set_up: SetUp, replaced: Replaced, has_sets: bool) -> Description:
    """The libraries' envs draw values in their constructors that a reset replaces. Those are left out.

    ``has_sets`` says that a bulk holds sets, which take a slower digest to compare between processes.
    """
    found: Description = {}
    places = dict.fromkeys(set_up.roots.values(), 0)
    queue = deque((node, node.kind is not Kind.CLASS) for node in places)
    reading = Pass(set_up.known_ids()) if has_sets else None

    def note(node: Node, label: str, *facts: Any) -> None:
        own = found.setdefault(node.layer, {})
        own[label] = zlib.crc32(repr(facts).encode(errors="replace"), own.get(label, 0))

    def fact_of(value: Any, key: Any, holder: Node, of_library: bool) -> Any:
        if (child := set_up.held_node(value)) is None:
            return value
        if child.kind is Kind.CONSTANT:  # a set of classes has another order in each process
            return child.cls.__name__, _name_of_code(child)
        if child not in places:
            places[child] = zlib.crc32(repr(key).encode(errors="replace"), places[holder] + 1)
            queue.append((child, of_library))
        return child.cls.__name__, _name_of_code(child), places[child]

    while queue:
        node, of_library = queue.popleft()
        of_library = of_library and libraries.is_library(node.cls)
        skipped = replaced.get(node, ()) if of_library else ()
        if skipped is None:
            continue
        if node.members is None:
            note(node, node.label, _content(node, None if node in replaced else reading))
            continue
        facts: list[tuple[str, Any, Any]] = []
        for key, value in node.members.items():
            is_absent = value is None or getattr(set_up.held_node(value), "kind", None) in UNWATCHED
            if key not in skipped and key is not LAYOUT and not (is_absent and node.kind in WITH_NAMES):
                key_fact = fact_of(key, len(facts), node, of_library)
                facts.append((node.label_of(key), key_fact, fact_of(value, key_fact, node, of_library)))
        if issubclass(node.cls, set | frozenset):
            facts = sorted(((label, None, fact) for label, _, fact in facts), key=repr)
        for label, *own in facts:
            note(node, label, *own)
    return found


def differences(saved: Description, here: Description, layers: Collection[str]) -> list[str]:
    pairs = [(saved.get(layer, {}), here.get(layer, {})) for layer in layers]
    labels = [label for there, own in pairs for label in {**own, **there} if there.get(label) != own.get(label)]
    return [label.removesuffix("[...]") for label in labels]


def _name_of_code(node: Node) -> Any:
    is_named = node.kind in (Kind.CALLABLE, Kind.CONSTANT) and (
        node.cls.__module__ in ("builtins", "numpy") or issubclass(node.cls, type)
    )
    return getattr(node.get(), "__name__", "") if is_named else ""


def _content(node: Node, reading: Pass | None) -> Any:
    if type(node.content) is bytes:
        return zlib.crc32(node.content)
    if type(node.content) is int:  # on a device, where it was not read before
        return None if (own := node.get()) is GONE else memory.checksum(own)
    if not isinstance(node.content, Digest):
        return None
    if reading is None or node.kind is Kind.MEMORY or (own := node.get()) is GONE:
        return node.content.content
    return reading.unordered_digest(own, node.kind)
