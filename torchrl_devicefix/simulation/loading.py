"""Giving an env its own set-up again, with a saved progress on top."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np

from torchrl_devicefix.simulation import libraries, memory
from torchrl_devicefix.simulation.kinds import SIMPLE, UNWATCHED, Kind, kind_of, undeclared_kind_of
from torchrl_devicefix.simulation.members import WITH_NAMES, Members, members, set_members, write_members
from torchrl_devicefix.simulation.nodes import GONE, Node
from torchrl_devicefix.simulation.set_up import SetUp
from torchrl_devicefix.simulation.streams import write_stream
from torchrl_devicefix.simulation.table import Placement, Table
from torchrl_devicefix.state import codec
from torchrl_devicefix.state.classes import is_a
from torchrl_devicefix.state.transaction import on_failure

Write = tuple[Any, Kind, Callable[[], Members], Members | None]
_NO_CHANGE = "members", (0, 0), list[Any]()


class Loader:
    """Works within a transaction.

    Args:
        set_up: That of the env which loads.
        progress: A ``Writer``'s entries and changes.
        layers: Those that are to take it. The others stay as they are.
        place: Where saved memory goes.
        with_streams: If not, the env keeps its own random streams.
    """

    def __init__(
        self,
        set_up: SetUp,
        progress: Mapping[str, Any],
        layers: Collection[str],
        place: Placement,
        with_streams: bool = True,
    ) -> None:
        self._set_up, self._layers, self._with_streams = set_up, layers, with_streams
        self._changes = [(target, *change) for layer, target, change in progress["changes"] if layer in layers]
        self._table = Table(
            set_up, progress["entries"], (own for target, *_, codes in self._changes for own in (target, *codes)), place
        )
        self.replaced: dict[Node, Collection[Any] | None] = {}

    def write(self) -> None:
        # A key's hash may depend on its attributes. So parts are filled before their holders, and tables last.
        blanks = sorted(self._table.blanks, key=lambda blank: SIMPLE.issuperset(map(type, blank[2])))[::-1]
        writes: list[Write] = [
            (obj, undeclared_kind_of(obj), self._filling(obj, undeclared_kind_of(obj), length, codes), None)
            for obj, length, codes in blanks
        ]
        writes += self._writes()
        for obj, kind, new, old in sorted(writes, key=lambda write: isinstance(write[0], dict | set)):
            set_members(obj, kind, new(), {}) if old is None else write_members(obj, kind, new(), old)
        self._empty_caches()

    def _empty_caches(self) -> None:
        """What an ``lru_cache`` holds followed from the state that is replaced."""
        held = [node.get() for node in self._set_up.nodes.values() if node.layer in self._layers]
        classes = {*map(type, held), *(type(blank[0]) for blank in self._table.blanks)}
        of_users = {base for cls in classes for base in cls.__mro__ if not libraries.is_library(base)}
        for own in (*held, *(method for cls in of_users for method in vars(cls).values())):
            if is_a(own, "functools", "_lru_cache_wrapper"):
                own.cache_clear()

    def write_declared(self) -> None:
        """Last and from the inside out, so that a declaration has the last word."""
        for target, tag, detail, _ in self._changes:
            if tag == "declared":
                on_failure(
                    (obj := self._table.value(target)).set_simulation_state,
                    codec.loads(codec.dumps(obj.get_simulation_state())),
                )
                obj.set_simulation_state(codec.loads(detail))

    def _writes(self) -> Iterator[Write]:
        """Leaves are written at once. Members are worked out later, when their new objects can be made."""
        leaves = self._set_up.changed_leaves()
        own_progress = {node: now for node, now, _ in self._set_up.changed_members()}
        for own in own_progress:
            if own.layer in self._layers and not own.has_its_class():
                raise ValueError(f"its {own.label} has changed its class; load into a new env")
        for target, tag, detail, codes in self._changes:
            node = self._table.nodes.get(target[0])
            if node is not None and tag not in ("members", "declared"):
                self.replaced[node] = None
            if tag in ("gone", "declared"):
                continue
            obj = self._table.target(target)
            kind = kind_of(obj) if node is None else node.kind
            if tag == "stream" and kind is Kind.STREAM:
                write_stream(obj, detail) if self._with_streams else None
            elif tag == "bytes" and node is not None and kind is Kind.MEMORY:
                _overwrite(node, detail)
            elif tag == "members" and node is not None:
                own_progress.pop(node, None)
                self.replaced[node] = {}
                yield obj, kind, self._changing(node, now := node.read(), detail, codes), now
            else:
                own_progress.pop(node, None)  # type: ignore[arg-type]
                now = members(obj, kind) if node is None else node.read()
                yield obj, kind, self._filling(obj, kind, detail, codes, _unwatched(now, kind)), now
        for node, now in own_progress.items():
            if node.layer in self._layers:
                yield node.get(), node.kind, self._changing(node, now, *_NO_CHANGE[1:]), now
        for node in leaves - self.replaced.keys():
            if node.layer in self._layers and node.get() is not GONE:
                if not isinstance(copy := node.copy or node.content, bytes):
                    raise ValueError(
                        f"its {node.label} has changed, and is too large to have been kept; load into a new env"
                    )
                _overwrite(node, copy)

    def _filling(
        self, obj: Any, kind: Kind, length: int, codes: list[Any], kept: Members | None = None
    ) -> Callable[[], Members]:
        if isinstance(obj, np.ndarray) and obj.size != length:
            raise ValueError(f"an array of {length} objects has {obj.size} here")
        return lambda: (kept or {}) | self._table.members(obj, kind, length, codes)

    def _changing(self, node: Node, now: Members, counts: tuple[int, int], codes: list[Any]) -> Callable[[], Members]:
        end_of_pairs, end_of_removed = counts[0], sum(counts)
        for key, code in zip(codes[:end_of_pairs:2], codes[1:end_of_pairs:2], strict=True):
            if type(key) is not list and is_a(now.get(key), "torch", "Tensor"):
                self._table.suggest_device(code, now[key].device)
        of_set_up = {key: _of_set_up(value, now.get(key)) for key, value in (node.members or {}).items()}

        def new() -> Members:
            saved = self._table.members(node.get(), node.kind, 0, codes[:end_of_pairs])
            removed = list(map(self._table.value, codes[end_of_pairs:end_of_removed]))
            if node in self.replaced:
                self.replaced[node] = dict.fromkeys((*saved, *removed))
            own = of_set_up | saved | _unwatched(now, node.kind)
            if not self._with_streams:
                own = {k: v for k, v in own.items() if kind_of(v) is not Kind.STREAM} | {
                    k: v for k, v in now.items() if kind_of(v) is Kind.STREAM
                }
            for key in removed:
                own.pop(key, None)
            for key, value in own.items():
                if value is GONE:
                    raise ValueError(
                        f"its {node.label_of(key)} is gone, and was too large to be kept; load into a new env"
                    )
            order = map(self._table.value, codes[end_of_removed:])
            return {key: own[key] for key in order if key in own} | own

        return new


def _of_set_up(member: Any, now: Any) -> Any:
    """A log or a renderer that the env has dropped does not come back."""
    if type(member) is not Node:
        return member
    return now if member.get() is GONE and member.kind in UNWATCHED else member.get()


def _unwatched(now: Members, kind: Kind) -> Members:
    """Renderers and engines stay with the env that has them."""
    has_keys = kind in WITH_NAMES or kind is Kind.MAPPING
    return {key: value for key, value in now.items() if kind_of(value) in UNWATCHED} if has_keys else {}


def _overwrite(node: Node, data: bytes) -> None:
    if (old := memory.bytes_of(own := node.get()).tobytes()) != data:
        try:
            memory.overwrite(own, data)
        except ValueError as error:
            raise ValueError(f"its {node.label} does not fit: {error}") from error
        on_failure(memory.overwrite, own, old)
        node.is_progress = node.is_progress or memory.device_of(own) != "cpu"  # no tensor's version shows this write
