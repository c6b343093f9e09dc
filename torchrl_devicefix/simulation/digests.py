"""Checksums of what is too large to copy, or cannot be looked into. They show whether it has changed."""

from __future__ import annotations

import contextlib
import io
import itertools
import pickle
import zlib
from collections import deque
from collections.abc import Container, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from torchrl_devicefix.simulation import memory
from torchrl_devicefix.simulation.kinds import SIMPLE, Kind, is_stream_class, kind_of, traits_of
from torchrl_devicefix.simulation.members import members
from torchrl_devicefix.state.classes import is_a, module_of

MOST_BYTES, MOST_ITEMS = 1 << 30, 5_000_000
MOST_NODES = 20_000  # objects that are followed one by one
CONTAINERS = frozenset((Kind.MAPPING, Kind.SEQUENCE, Kind.FROZEN))
_BULK_ITEMS, _FEW, _CHUNK = 1024, 16, 2048
_NATIVE = frozenset((list, dict, tuple, set, frozenset))
_shared: ContextVar[dict[int, tuple[Digest, list[Any]]] | None] = ContextVar("shared digests", default=None)


class TooLargeError(Exception):
    def __init__(self) -> None:
        super().__init__(f"it holds more than {MOST_BYTES >> 30} GiB or {MOST_ITEMS:,} items")


class Digest(NamedTuple):
    """``content`` is the same in any process, and ``identity`` covers what holds only in this one."""

    content: int
    identity: int = 0
    unseen: str | None = None  # the type of something within that gives no checksum


def is_bulk(obj: Any, kind: Kind) -> bool:
    """Whether a container, such as a data set, is read as a whole. That is quick, but keeps no copy."""
    count = 1
    while kind in CONTAINERS and (size := obj.size if isinstance(obj, np.ndarray) else len(obj)) > 0:
        if (count := count * size) > _BULK_ITEMS:
            return True
        if count <= _FEW or type(obj) not in _NATIVE:
            break
        if type(obj) is dict and type(next(iter(obj))) is str and size <= 4 * _FEW:  # settings, each of its own kind
            break
        obj = next(iter(obj.values() if type(obj) is dict else obj))
        kind = Kind.FROZEN if type(obj) is tuple else kind_of(obj)
    return False


@contextlib.contextmanager
def shared_between_envs() -> Iterator[None]:
    """While no env's code runs, what several envs hold is read once."""
    token = _shared.set({})
    try:
        yield
    finally:
        _shared.reset(token)


def checksum_of(obj: Any) -> int:
    """Of an object and all that it holds, alike in any process."""
    return Pass(()).unordered_digest(obj, kind_of(obj))


def interior(bulk: Any, known: Container[int]) -> Iterator[tuple[Any, Kind, Any]]:
    """Each object within a bulk, with its kind and its first holder. Those that are ``known`` are not entered."""
    queue, seen = deque([(bulk, kind_of(bulk))]), {id(bulk): bulk}
    while queue:
        holder, kind = queue.popleft()
        if type(holder) is list:
            held: Any = holder
        else:
            own = holder if type(holder) is dict else members(holder, kind)
            held = own.values() if SIMPLE.issuperset(map(type, own)) else (*own, *own.values())
        for value in held:
            is_new = type(value) not in SIMPLE and id(value) not in seen and id(value) not in known
            if is_new and (kind := kind_of(value)) is not Kind.VALUE:
                seen[id(value)] = value
                queue.append((value, kind))
                yield value, kind, holder


class Pass:
    """One reading of an env's large and opaque parts.

    Args:
        known: The ids of the objects that are followed one by one. A bulk only refers to those.

    Attributes:
        relies_on: By the id of a bulk, the earlier ones through which some of its objects were read.
    """

    def __init__(self, known: Container[int]) -> None:
        self.relies_on: dict[int, set[int]] = {}
        self._known, self._bytes, self._items = known, 0, 0
        self._shared = {} if (shared := _shared.get()) is None else shared
        self._numbers: dict[int, int] = {}  # of the objects read so far, which _held keeps alive
        self._held: list[Any] = []
        self._starts: list[tuple[int, int]] = []

    def digest(self, obj: Any, kind: Kind) -> Digest:
        if id(obj) in self._shared:
            digest, held = self._shared[id(obj)]
            if kind is not Kind.MEMORY:
                self._starts.append((len(self._held), id(obj)))
                self._held += held
            return digest
        if kind is Kind.MEMORY:
            self._count(0 if memory.is_read_only_file(obj) else memory.size_of(obj), 0)
            self._shared[id(obj)] = (digest := Digest(memory.checksum(obj))), [obj]
            return digest
        start = len(self._held)
        try:
            digest = self._read(obj, kind, _QuickReader)
        except RecursionError:  # a long chain of lists or dicts
            del self._held[start:]
            self._numbers.clear()
            digest = self._read(obj, kind, _StepwiseReader)
        held = self._held[start:]
        if not self._is_of_one_env and not self.relies_on.get(id(obj)) and held:
            self._shared[id(obj)] = digest, held
        return digest

    def unordered_digest(self, bulk: Any, kind: Kind) -> int:
        """Slower, but the same whichever order a process gives to the sets within."""
        return self._read(bulk, kind, _StepwiseReader).content

    def _read(self, obj: Any, kind: Kind, reader_class: type[_QuickReader]) -> Digest:
        numbered = len(self._numbers)  # the rest was read for another env
        self._numbers.update(zip(map(id, self._held[numbered:]), itertools.count(numbered)))
        self._content = self._identity = 0
        self._is_of_one_env = False
        self._unseen: str | None = None
        self._start, self._relied = len(self._held), self.relies_on.setdefault(id(obj), set())
        self._starts.append((self._start, id(obj)))
        self._pending: list[Any] = []
        reader = reader_class(self)
        try:
            if kind is Kind.OPAQUE:
                self._numbers[id(obj)] = len(self._held)
                self._held.append(obj)
                reader.read([obj])
            else:
                self._take(obj)
            while self._pending:
                level, self._pending = self._pending, []
                for start in range(0, len(level), _CHUNK):
                    for chunk in self._contents(level[start : start + _CHUNK]):
                        reader.read(chunk)
        except (RecursionError, TooLargeError):
            raise
        except Exception:  # an object may refuse to be pickled in any way
            self._unseen = reader.last_opaque or type(obj).__name__
        return Digest(self._content, self._identity, self._unseen)

    def _contents(self, objects: list[Any]) -> Iterator[list[Any]]:
        """What the objects hold, in pieces that keep the pickler's memo small."""
        self._count(0, len(objects))
        by_class: dict[type, list[Any]] = {}
        for cls, run in itertools.groupby(objects, type):
            by_class.setdefault(cls, []).extend(run)
        for cls, alike in by_class.items():
            yield from [records] if (records := _records(cls, alike)) else self._contents_of_each(alike)

    def _contents_of_each(self, objects: list[Any]) -> Iterator[list[Any]]:
        small = []
        for obj in objects:
            kind = kind_of(obj)
            if type(obj) in _NATIVE and len(obj) > _CHUNK:
                self._count(0, len(obj))
                items = itertools.chain(obj, obj.values()) if type(obj) is dict else iter(_in_order(obj))
                while chunk := list(itertools.islice(items, _CHUNK)):
                    yield chunk if type(obj) is not list or not self._take_all(chunk) else [len(chunk)]
            else:
                own = _in_order(obj) if isinstance(obj, set | frozenset) else members(obj, kind)
                small += [type(obj).__name__, *(itertools.chain(*own.items()) if isinstance(own, dict) else own)]
                small += self._beside_members(obj, kind)
        yield small

    def _beside_members(self, obj: Any, kind: Kind) -> list[Any]:
        if isinstance(obj, np.ndarray):
            offset = memory.address_of(obj) - memory.address_of(memory.root_of(obj)) if kind is Kind.VIEW else 0
            return [
                obj.dtype.str,
                obj.shape,
                obj.strides,
                offset,
                *([self.digest(obj, kind).content] if kind is Kind.MEMORY else []),
            ]
        if kind is Kind.TENSOR and not obj.is_cpu:
            self._note_identity(id(obj), -1 if obj.is_inference() else obj._version)
        elif kind is Kind.MEMORY and memory.device_of(obj) == "cpu":
            return [self.digest(obj, kind).content]
        elif kind in (Kind.ELSEWHERE, Kind.ENGINE, Kind.DECLARED):
            self._unseen = type(obj).__name__
        return []

    def _take(self, obj: Any) -> int:
        """Have an object read once, and give its number."""
        if (number := self._numbers.get(id(obj))) is None:
            number = self._numbers[id(obj)] = len(self._held)
            self._held.append(obj)
            self._pending.append(obj)
        elif number < self._start:
            self._relied.add(next(owner for start, owner in reversed(self._starts) if start <= number))
        return number - self._start

    def _take_all(self, objects: list[Any]) -> bool:
        """``_take`` at the speed of C, for records of one class that are all new."""
        if traits_of(type(objects[0])).kind is not Kind.OBJECT or len(set(map(type, objects))) > 1:
            return False
        numbers = dict(zip(map(id, objects), itertools.count(len(self._held))))
        if (
            len(numbers) < len(objects)
            or not self._numbers.keys().isdisjoint(numbers)
            or any(map(self._known.__contains__, numbers))
        ):
            return False
        self._numbers.update(numbers)
        self._held += objects
        self._pending += objects
        return True

    def _note_identity(self, *numbers: int) -> None:
        self._identity = hash((self._identity, *numbers)) or 1

    def _count(self, size: int, items: int) -> None:
        self._bytes, self._items = self._bytes + size, self._items + items
        if self._bytes > MOST_BYTES or self._items > MOST_ITEMS:
            raise TooLargeError

    def write(self, data: Any) -> None:
        self._count(memoryview(data).nbytes, 0)
        self._content = zlib.crc32(data.raw() if isinstance(data, pickle.PickleBuffer) else data, self._content)

    def stand_in(self, value: Any, kind: Kind) -> Any:
        """What the pickler writes in place of an object."""
        if kind is Kind.IGNORED:
            return "ignored"
        if kind is Kind.CONSTANT or id(value) in self._known:
            self._note_identity(id(value))
            self._is_of_one_env |= kind is not Kind.CONSTANT
            return type(value).__name__
        return self._take(value)


class _QuickReader(pickle.Pickler):
    """Built-in containers and values go through at the speed of C."""

    def __init__(self, reading: Pass) -> None:
        super().__init__(reading, protocol=5)
        self._reading, self._values = reading, set[type]()
        self.last_opaque: str | None = None

    def read(self, chunk: list[Any]) -> None:
        self.clear_memo()
        self.dump(chunk)

    def reducer_override(self, value: Any) -> Any:
        if type(value) in self._values or value is _stand_in:
            return NotImplemented
        if isinstance(value, type) or (kind := kind_of(value)) is Kind.VALUE:
            if isinstance(value, type | np.dtype) or hasattr(value, "_value_"):  # by name, since it may be local
                return _stand_in, (value.__qualname__ if isinstance(value, type) else repr(value),)
            self._values.add(type(value))
            return NotImplemented
        if kind is Kind.OPAQUE or is_stream_class(type(value)):
            self.last_opaque = type(value).__name__
            return _stand_in, _opaque_state(value)
        return _stand_in, (self._reading.stand_in(value, kind),)


class _StepwiseReader(_QuickReader):
    """Built-in containers too are read one at a time."""

    def read(self, chunk: list[Any]) -> None:
        self._chunk, self.fast = chunk, True
        self.dump(chunk)

    def persistent_id(self, value: Any) -> Any:
        if type(value) not in (list, dict, set, frozenset) or value is self._chunk:
            return None
        return self._reading.stand_in(value, kind_of(value))


def _records(cls: type, objects: list[Any]) -> list[Any] | None:
    """The attributes of plain objects, at the speed of C."""
    if (traits := traits_of(cls)).kind is not Kind.OBJECT or traits.unwatched:
        return None
    try:
        slots = [list(map(getattr(cls, name).__get__, objects)) for name in traits.slots]
    except AttributeError:  # one is empty
        return None
    return [cls.__name__, *slots, *map(vars, objects if cls.__dictoffset__ else ())]


def _stand_in(*_: Any) -> None:
    """Named in the streams that are only ever hashed."""


def _opaque_state(value: Any) -> tuple[Any, ...]:
    if isinstance(value, io.IOBase) and not isinstance(value, io.StringIO | io.BytesIO):
        return (value.tell(),)
    if is_a(value, "torch", "Tensor") and (value.is_meta or type(value).__name__.startswith("Uninitialized")):
        return ()
    reduced = value.__reduce_ex__(5)
    if isinstance(reduced, str):
        return (reduced,)
    if module_of(type(value)).startswith("pandas.") and len(reduced) > 2:
        reduced = (*reduced[:2], _without_caches(reduced[2]), *reduced[3:])
    return tuple(
        list(part) if index > 1 and isinstance(part, Iterator) else part for index, part in enumerate(reduced[1:])
    )


def _without_caches(state: Any) -> Any:
    """Reading a date index fills one of pandas' caches, which its pickle then holds."""
    if type(state) is tuple:
        parts = map(_without_caches, state)
        return tuple(part for part in parts if type(part) is not dict or part)
    return {key: value for key, value in state.items() if key != "_cache"} if type(state) is dict else state


def _in_order(container: Any) -> Any:
    """The order of a set of strings differs from process to process."""
    if isinstance(container, set | frozenset):
        return sorted(container, key=lambda item: repr(item) if kind_of(item) is Kind.VALUE else "")
    return container
