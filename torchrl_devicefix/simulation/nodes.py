"""One object of an env's set-up: where it is, and what it held."""

from __future__ import annotations

import operator
import sys
import weakref
from collections.abc import Collection
from typing import Any

from torchrl_devicefix.simulation import memory
from torchrl_devicefix.simulation.digests import Digest
from torchrl_devicefix.simulation.kinds import SIMPLE, UNWATCHED, Kind, kind_of
from torchrl_devicefix.simulation.members import WITH_NAMES, Members, members

GONE: Any = object()


class Node:
    """It keeps its object alive, for a way back. It lets go of a large one that the env has dropped.

    Attributes:
        members: What it held, with the stand-ins of objects that are not kept. ``None`` for a leaf.
        content: Of a leaf: a copy of its memory, its digest, or the version of a device's tensor.
        is_large: It is known by its digest, is a view of such memory, or is a container that leads to a resource.
        is_progress: A reset or a load has changed the leaf, so that ``content`` no longer tells.
        parent, step: The holder on the shortest way to it, and its key or position there.
    """

    __slots__ = (
        *("kind", "cls", "id", "_kept", "holders", "left_out", "members", "content", "copy"),
        *("is_large", "is_progress", "parent", "step", "layer", "label"),
    )

    def __init__(self, obj: Any, kind: Kind) -> None:
        self.kind, self.cls, self.id = kind, type(obj), id(obj)
        self._kept: Any = obj
        self.holders: list[Node] = []
        self.left_out: Collection[str] = ()
        self.members: Members | None = None
        self.content: bytes | Digest | int | None = None
        self.copy: bytes | None = None
        self.is_large = self.is_progress = False
        self.parent: Node | None = None
        self.step: Any = None
        self.layer = self.label = ""

    def hold_weakly(self) -> None:
        """For the env itself, a resource, and a storage, whose reference count does not show its tensors."""
        if type(self._kept) is not _Weak and self._kept is not GONE:
            self._kept = _Weak(self._kept)

    def let_go_if_dropped(self) -> None:
        """Lists take no weak reference, and with one NumPy resizes no array and torch swaps no tensor."""
        if type(self._kept) is not _Weak and _references_to(self) == _HELD_ONLY_HERE:
            self._kept = GONE

    @property
    def stands_in(self) -> bool:
        """Whether other nodes hold this one in place of its object."""
        return self.is_large or type(self._kept) is _Weak

    def get(self) -> Any:
        """The object, or ``GONE`` if the env has dropped a large one."""
        if type(self._kept) is _Weak:
            return GONE if (obj := self._kept()) is None else obj
        return self._kept

    def has_its_class(self) -> bool:
        return (obj := self.get()) is GONE or type(obj) is self.cls

    def read(self) -> Members:
        """Its members as they are now."""
        return {} if (obj := self.get()) is GONE else members(obj, self.kind, self.left_out)

    def label_of(self, key: Any) -> str:
        """The name of a member, for a user. All that a sequence or a table holds goes by the name of that."""
        is_named = self.kind in WITH_NAMES or (
            self.kind is Kind.MAPPING and type(key) is str and len(self.members or ()) <= 64
        )
        if not is_named or self.label.endswith("[...]") or key.startswith("\0"):
            is_container = self.kind in (Kind.SEQUENCE, Kind.MAPPING, Kind.FROZEN)
            return f"{self.label}[...]" if is_container and not self.label.endswith("[...]") else self.label
        return f"{self.label}.{key}" if self.kind in WITH_NAMES else f"{self.label}[{key!r}]"


class _Weak(weakref.ref[Any]):
    pass


def _references_to(node: Node) -> int:
    return sys.getrefcount(node._kept)


_HELD_ONLY_HERE = _references_to(Node([], Kind.SEQUENCE))


def is_same(old: Any, new: Any) -> bool:
    """``old`` is from a node's members."""
    if old is new:
        return True
    if type(old) is Node:
        return id(new) == old.id and old.get() is new
    if type(old) is not type(new) or memory.is_record(new):
        return False
    if type(old) is tuple:
        return len(old) == len(new) and all(map(is_same, old, new))
    if type(old) is float:
        return old.hex() == new.hex()
    return old == new if type(old) in SIMPLE else kind_of(old) is Kind.VALUE and repr(old) == repr(new) and old == new


def changed_keys(old: Members, new: Members) -> list[Any]:
    """Those that were bound, rebound or removed. A renderer or an engine that comes or goes is no change."""
    if len(old) == len(new) and all(map(operator.is_, old.values(), new.values())) and all(map(operator.is_, old, new)):
        return []
    keys = [
        key for key, value in new.items() if not is_same(old.get(key, GONE), value) and kind_of(value) not in UNWATCHED
    ]
    gone = ((key, own.kind if type(own) is Node else kind_of(own)) for key, own in old.items() if key not in new)
    return keys + [key for key, kind in gone if kind not in UNWATCHED]


def is_reordered(old: Members, new: Members) -> bool:
    """Whether changing, adding and removing keys would leave a dict in another order."""
    expected = [*(key for key in old if key in new), *(key for key in new if key not in old)]
    return not all(map(is_same, expected, new))
