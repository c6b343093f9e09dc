"""Objects whose end a program can notice, such as an open file. The set-up must not keep those alive."""

from __future__ import annotations

import mmap
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any

from torchrl_devicefix.simulation import libraries, memory
from torchrl_devicefix.simulation.kinds import Kind
from torchrl_devicefix.simulation.nodes import GONE, Node

_LASTING = frozenset((Kind.CONSTANT, Kind.CLASS, Kind.ENGINE, Kind.STREAM))


def release(nodes: Collection[Node], roots: Collection[Node], node_of: Callable[[Any], Node | None]) -> None:
    """Hold each resource weakly, and all that leads to one. A list or a dict cannot be, and goes after a reset."""
    pending = [node for node in nodes if _is_resource(node)]
    places: defaultdict[Node | None, list[tuple[Node, Any]]] = defaultdict(list)
    for holder in nodes if pending else ():
        for key, value in (holder.members or {}).items():
            places[node_of(value)].append((holder, key))
    done = set(roots)
    while pending:
        if (node := pending.pop()) in done:
            continue
        done.add(node)
        if node.cls.__weakrefoffset__ and node.kind is not Kind.TENSOR:  # torch swaps no tensor with a weak reference
            node.hold_weakly()
        elif node.members is not None:
            node.is_large = True
        for holder, key in places[node] if node.stands_in else ():
            assert holder.members is not None
            holder.members[key] = node
            pending.append(holder)


def _is_resource(node: Node) -> bool:
    if node.kind in _LASTING or (obj := node.get()) is GONE:
        return False
    if hasattr(node.cls, "__del__") or node.cls is mmap.mmap or (node.kind is Kind.MEMORY and memory.is_mapped(obj)):
        return True
    if libraries.is_library(node.cls):
        return False
    is_compiled = node.kind is Kind.OPAQUE and not libraries.is_among(node.cls, libraries.OPAQUE)
    return is_compiled or weakref.getweakrefcount(obj) > 0
