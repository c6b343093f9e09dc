"""Sorting the things that an env holds by how their state is read."""

from __future__ import annotations

import enum
import functools
import io
import random
import threading
import weakref
from collections import deque
from types import (
    BuiltinFunctionType,
    CellType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from types import WrapperDescriptorType as Slot
from typing import Any, NamedTuple

import numpy as np

from torchrl_devicefix.simulation import libraries, memory
from torchrl_devicefix.state import scalars
from torchrl_devicefix.state.classes import imported, module_of

SIMPLE = frozenset((type(None), bool, int, float, str, bytes))
DICT_VIEWS: tuple[type, ...] = (type({}.keys()), type({}.values()), type({}.items()), MappingProxyType)
_OPEN_BASES = ("builtins", "collections", "types", "typing", "abc")
_OPEN_TYPES = (dict, list, tuple, set, frozenset, deque)
# A load gives them their state, but another thread would miss a signal that is sent through a copy.
_SIGNALS = (threading.Event, threading.Semaphore, threading.Barrier)


class Kind(enum.Enum):
    VALUE = "immutable, and saved as it is"
    CONSTANT = "code, which is known by its identity"
    IGNORED = "a renderer, a log or a lock"
    ENGINE = "MuJoCo or ALE, which have interfaces of their own"
    STREAM = "a random generator"
    OBJECT = "all its state is in its attributes"
    DECLARED = "it has get_simulation_state and set_simulation_state"
    CLASS = "the class of a user's env, with its class attributes"
    MAPPING = "a dict"
    SEQUENCE = "a list, a deque, a set or an array of objects"
    FROZEN = "a tuple or a frozen set"
    CALLABLE = "a function, a method, a partial or a view of a dict"
    CELL = "a variable of a closure"
    TENSOR = "a layout on a storage"
    VIEW = "a layout on another array"
    MEMORY = "a storage, or an array that is no view"
    OPAQUE = "only its pickle, if it has one, shows whether it has changed"
    ELSEWHERE = "its state is out of sight"

    __hash__ = object.__hash__  # Enum's own is written in Python


UNWATCHED = frozenset((Kind.IGNORED, Kind.ENGINE))


class Traits(NamedTuple):
    """What all instances of a class have in common. Without a ``kind``, each has to be looked at."""

    kind: Kind | None
    slots: tuple[str, ...]
    unwatched: frozenset[str]
    always_progress: frozenset[str]


# By id and weakly, since a class may close over a data set.
_traits: dict[int, Traits] = {}


def traits_of(cls: type) -> Traits:
    if (traits := _traits.get(id(cls))) is None:
        bases = [base for base in cls.__mro__ if "__slots__" in vars(base)]
        slots = [name for base in bases for name, own in vars(base).items() if type(own) is MemberDescriptorType]
        names = libraries.unwatched_names(cls), libraries.progress_names(cls)
        traits = _traits[id(cls)] = Traits(_kind_of_instances(cls), tuple(slots), *names)
        weakref.finalize(cls, _traits.pop, id(cls), None).atexit = False
    return traits


def kind_of(value: Any) -> Kind:
    if (cls := type(value)) in SIMPLE:
        return Kind.VALUE
    return (_traits.get(id(cls)) or traits_of(cls)).kind or _kind_of_one(value, cls)


def undeclared_kind_of(value: Any) -> Kind:
    """For reading or writing all of an object's attributes, whether or not it declares its state."""
    return Kind.OBJECT if (kind := kind_of(value)) is Kind.DECLARED else kind


def is_never_copied(value: Any) -> bool:
    """A copy of its owner shares it, or has the one that its own constructor made."""
    return kind_of(value) in UNWATCHED or issubclass(type(value), _SIGNALS)


def declares_its_state(cls: type) -> bool:
    return hasattr(cls, "get_simulation_state") and hasattr(cls, "set_simulation_state")


def process_streams() -> dict[str, Any]:
    found = {
        "numpy": ("numpy.random.mtrand", "_rand"),
        "python": ("random", "_inst"),
        "torch": ("torch", "default_generator"),
    }
    return {name: stream for name, place in found.items() if (stream := imported(*place)) is not None}


def is_stream_class(cls: type) -> bool:
    if issubclass(cls, random.Random):
        return not issubclass(cls, random.SystemRandom)
    return issubclass(cls, np.random.RandomState | np.random.Generator) or libraries.is_among(cls, _TORCH_STREAM)


_TORCH_STREAM, _TENSOR = ("torch._C.Generator.",), ("torch.Tensor.",)
_FILES = ("_io._IOBase.", "tempfile._TemporaryFileWrapper.")


def _kind_of_instances(cls: type) -> Kind | None:
    if cls in SIMPLE or issubclass(cls, np.generic | enum.Enum) or scalars.name_of(cls):
        return Kind.VALUE
    for prefixes, kind in ((libraries.ENGINES, Kind.ENGINE), (libraries.IGNORED, Kind.IGNORED)):
        if libraries.is_among(cls, prefixes):
            return kind
    if issubclass(cls, ModuleType) or cls in (list, tuple, np.ndarray, np.memmap, BuiltinFunctionType):
        return None
    if cls is object or libraries.is_among(cls, libraries.CONSTANT):
        return Kind.CONSTANT
    if is_stream_class(cls) or libraries.is_among(cls, (*_TENSOR, *_FILES)):
        return None
    if libraries.is_among(cls, libraries.ELSEWHERE):
        return Kind.ELSEWHERE
    if declares_its_state(cls):
        return Kind.DECLARED
    if cls in (FunctionType, MethodType, functools.partial) or issubclass(cls, DICT_VIEWS):
        return Kind.CALLABLE
    if libraries.is_among(cls, ("torch.storage.UntypedStorage.",)):
        return Kind.MEMORY
    if cls is CellType:
        return Kind.CELL
    if libraries.blank_arguments(cls) is not None:
        return Kind.SEQUENCE
    if libraries.is_among(cls, libraries.OPAQUE) or not _is_open(cls):
        return Kind.OPAQUE
    if issubclass(cls, list | deque | set):
        return Kind.SEQUENCE
    return Kind.MAPPING if issubclass(cls, dict) else Kind.FROZEN if issubclass(cls, tuple | frozenset) else Kind.OBJECT


def _kind_of_one(value: Any, cls: type) -> Kind:
    if cls is list:
        is_of_sprites = value and traits_of(type(value[0])).kind is Kind.IGNORED
        return Kind.IGNORED if is_of_sprites and len(set(map(type, value))) == 1 else Kind.SEQUENCE
    if cls is tuple:
        return Kind.VALUE if SIMPLE.issuperset(map(type, value)) else Kind.FROZEN
    if issubclass(cls, np.ndarray):
        if value.dtype.hasobject:
            return Kind.SEQUENCE if value.dtype == object else Kind.OPAQUE
        root = memory.root_of(value)
        return Kind.OPAQUE if not memory.is_dense(root) else Kind.MEMORY if root is value else Kind.VIEW
    if issubclass(cls, ModuleType):
        return Kind.ELSEWHERE if value.__name__ in libraries.SIMULATOR_MODULES else Kind.CONSTANT
    if cls is BuiltinFunctionType:
        return Kind.CONSTANT if isinstance(value.__self__, ModuleType | type | None) else Kind.CALLABLE
    if issubclass(cls, imported("torch", "Tensor") or ()):
        return Kind.TENSOR if memory.has_storage(value) else Kind.OPAQUE
    if is_stream_class(cls):  # the global ones belong to the collector
        return Kind.CONSTANT if any(value is own for own in process_streams().values()) else Kind.STREAM
    return Kind.OPAQUE if not value.closed and value.readable() else Kind.IGNORED  # a file


def _is_open(cls: type) -> bool:
    """Whether its attributes and its items are all that an instance knows."""
    if issubclass(cls, io.IOBase | BaseException | int | float | str | bytes):
        return False
    if not (issubclass(cls, _OPEN_TYPES) or cls.__dictoffset__ or hasattr(cls, "__slots__")):
        return False
    compiled = [base for base in cls.__mro__ if module_of(base) not in _OPEN_BASES]
    constructors = (vars(base).get(name) for base in compiled for name in ("__new__", "__init__"))
    return not any(isinstance(own, BuiltinFunctionType | Slot) for own in constructors)
