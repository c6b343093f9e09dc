"""The Python state that a call can read, and a quick check that none of it has changed.

That is everything that its module holds, the classes of those objects, and the globals that its code names.
"""

from __future__ import annotations

import builtins
import collections
import contextvars
import dis
import enum
import functools
import gc
import itertools
import logging
import operator
import re
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictParams
from torch._C._dynamo.guards import TensorGuards, dict_version

from torchrl_devicefix.replaying.purity import (
    NotReplayableError,
    is_declared,
    is_library,
    is_pythons,
    is_reviewed,
    undeclared,
)
from torchrl_devicefix.swap.catalogue import PACKAGE

MOST_OBJECTS = 50_000
_MOST_BYTES = 4096
_IMMUTABLE = 1 << 8  # the flag of a class that cannot be patched
_ABSENT = object()
_UNCHANGING = (
    *(type(None), int, float, complex, str, bytes, range, slice, enum.Enum, re.Pattern, type(Ellipsis)),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.finfo, torch.Generator),
    *(np.generic, np.dtype, np.ufunc, logging.Logger, weakref.ref, type(threading.Lock()), type(threading.RLock())),
    *(types.CodeType, types.MethodDescriptorType, types.WrapperDescriptorType),
    *(types.GetSetDescriptorType, types.MemberDescriptorType, types.GenericAlias, types.UnionType),
)
# Attributes that no call reads. The last is our count of annealing steps.
_UNREAD = frozenset(
    {
        "__slotnames__",
        "__annotations__",
        "__warningregistry__",
        "_abc_impl",
        "_non_persistent_buffers_set",
        "_annealed_steps",
    }
    | {f"_{load}state_dict_{when}hooks" for load in ("", "load_") for when in ("", "pre_", "post_")}
    | {"_forward_hooks_with_kwargs", "_forward_hooks_always_called", "_forward_pre_hooks_with_kwargs"}
)
_UNREAD_IN_TENSORDICTS = _UNREAD | {"_cache", "_last_op", "_last_op_queue", "__lock_parents_weakrefs"}
_UNREAD_IN_TENSORDICTS |= {"_is_locked", "_is_shared", "_is_memmap"}
_BETWEEN = (_ABSENT,)  # or an item could move from the end of one list to the start of the next


def layout_guard(tensors: list[torch.Tensor]) -> Callable[..., bool]:
    """Checks type, dtype, device, shape, strides and ``requires_grad``, and the thread's dispatch state."""
    sizes, strides = [list(own.shape) for own in tensors], [list(own.stride()) for own in tensors]
    return TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check  # type: ignore[arg-type]


class _Entries:
    """What a dict held. Either all of it, in order, or only the names that were looked up."""

    def __init__(self, source: dict[Any, Any], whole: bool, unread: frozenset[str] = frozenset()) -> None:
        self.source, self.whole, self.unread = source, whole, unread
        self.seen = self.current() if whole else {}
        self.has_twins = False

    def current(self) -> dict[Any, Any]:
        return {key: value for key, value in list(self.source.items()) if key not in self.unread}

    def holds(self) -> bool:
        if not self.whole:
            return all(_is_same(self.source.get(key, _ABSENT), value) for key, value in self.seen.items())
        now = self.current()
        if list(now) != list(self.seen):
            return False
        pairs = [pair for pair in zip(now.values(), self.seen.values(), strict=True) if not _is_same(*pair)]
        self.has_twins = bool(pairs)
        return all(_is_twin(*pair) for pair in pairs)


def _is_twin(a: Any, b: Any) -> bool:
    """``to_module`` leaves a network's own TensorDictParams with a copy of what it had."""
    if type(a) is type(b) is TensorDictParams:
        a, b = a._param_td, b._param_td
    if a is b or not type(a) is type(b) is TensorDict:
        return a is b
    own, other = a._tensordict, b._tensordict
    is_alike = (a._batch_size, a._device, list(own)) == (b._batch_size, b._device, list(other))
    return is_alike and all(map(_is_twin, own.values(), other.values()))


def _is_same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and type(a) in (int, float, str, torch.Size) and repr(a) == repr(b))


class Footprint:
    """Raises ``NotReplayableError`` where the module holds code or state that it cannot answer for.

    It has no reference to the module, unless ``leads_back`` is set.
    """

    def __init__(self, owner: Any) -> None:
        self.tensors: list[torch.Tensor] = []
        self.leads_back = False
        self._owner = id(owner)
        self._met: dict[int, Any] = {}
        self._entries: dict[int, _Entries] = {}
        self._classes: dict[int, type] = {}
        self._names: set[str] = set()
        self._flags: set[Any] = set()
        self._modules: list[types.ModuleType] = []
        self._has_users_code = False
        # Lists, sets, cells and instances. The collector's view of them gives their items, class and slots at once.
        self._containers: list[Any] = []
        self._contents: list[Any] = []
        self._readings: list[tuple[Callable[[], Any], Any]] = []
        self._watched: list[_Entries] = []
        self._dicts: list[dict[Any, Any]] = []
        self._empty: list[dict[Any, Any]] = []
        self._versions: list[int] = []
        self._total = -1
        self._check_class(type(owner))
        self._add_users_class(type(owner))
        self._add_class(torch.nn.Parameter)
        self._walk(list(self._attributes(owner)), trusted=False)
        self._first_tensors = len(self.tensors)
        self._first_layouts = layout_guard(self.tensors)
        self._layouts = self._first_layouts

    def __contains__(self, obj: Any) -> bool:
        return id(obj) in self._met

    def add_code(self, code: types.CodeType, namespace: dict[str, Any], trusted: bool) -> None:
        """Take in what this code names, before it runs. For a user's code, also all that those objects hold."""
        if is_pythons(namespace.get("__name__", "")):
            return
        attributes = own = code.co_names
        if trusted:
            self._has_users_code = True
            self._walk([sys.modules[name] for name in own if name in sys.modules], True)  # it may import them
            attributes += tuple(part for part in code.co_consts if isinstance(part, str))
            # A script's variables change all the time, and may have the name of a tensor's method.
            own = tuple(step.argval for step in dis.get_instructions(code) if step.opname.endswith("_GLOBAL"))
        self._names.update(attributes)
        spaces, visited = [(namespace, own), (vars(builtins), own)], set()
        for space, names in spaces:
            for value in self._look_up(space, names):
                self._walk([value], trusted=True) if trusted else self._add_library_global(value)
                if isinstance(value, types.ModuleType) and id(value) not in visited:
                    visited.add(id(value))
                    spaces.append((vars(value), attributes))

    def add_type_of(self, obj: Any) -> None:
        self._add_class(obj if isinstance(obj, type) else type(obj))

    def add_flag(self, key: Any, read: Callable[[], Any]) -> None:
        """A setting that lies outside Python's objects."""
        if key not in self._flags:
            self._flags.add(key)
            self._add_reading(read)

    def seal(self) -> bool:
        """End the recording. Returns whether the call has left all as it was."""
        for module in self._modules:  # one function may have handed it to another, which names its attributes
            for value in self._look_up(vars(module), sorted(self._names)):
                self._add_library_global(value) if is_library(module.__name__) else self._walk([value], trusted=True)
        while self._has_users_code and (plain := [own for own in self.tensors if id(vars(own)) not in self._met]):
            self._walk(list(map(vars, plain)), trusted=True)
        for cls in list(self._classes.values()):
            for name in self._names & vars(cls).keys():
                self._add_library_global(vars(cls)[name])
        self._empty = [own.source for own in self._entries.values() if own.whole and not own.seen and not own.source]
        empty = set(map(id, self._empty))
        self._watched = [own for key, own in self._entries.items() if key not in empty and (own.whole or own.seen)]
        self._dicts = [entries.source for entries in self._watched]
        self._versions = [-1] * len(self._dicts)
        self._layouts = layout_guard(self.tensors)
        return self._first_layouts(*self.tensors[: self._first_tensors]) and self.holds()

    def holds(self) -> bool:
        # Versions only grow, so their sum tells.
        if any(self._empty) or (sum(map(dict_version, self._dicts)) != self._total and not self._entries_hold()):
            return False
        contents = gc.get_referents(*self._containers)
        if len(contents) != len(self._contents) or not all(map(operator.is_, contents, self._contents)):
            return False
        for read, value in self._readings:
            if read() != value:
                return False
        return self._layouts(*self.tensors)

    def changed_names(self) -> list[str]:
        changed = [entries for entries in self._watched if not entries.holds()]
        pairs = [(own.seen, own.current() if own.whole else own.source) for own in changed]
        return [str(key) for seen, now in pairs for key in seen if not _is_same(seen[key], now.get(key, _ABSENT))]

    def _entries_hold(self) -> bool:
        """A dict that has been written to may hold what it did, as after ``to_module``."""
        versions = list(map(dict_version, self._dicts))
        for place in itertools.compress(itertools.count(), list(map(operator.ne, versions, self._versions))):
            if not self._watched[place].holds():
                return False
            if self._watched[place].has_twins:  # no version tells of their changes
                versions[place] = -1
        self._versions, self._total = versions, sum(versions)
        return True

    def _walk(self, todo: list[Any], trusted: bool) -> None:
        """``trusted``: declared code names these objects, so the functions among them need no declaration."""
        while todo:
            obj = todo.pop()
            if isinstance(obj, _UNCHANGING) or id(obj) in self._met:
                continue
            self._met[id(obj)] = obj
            if id(obj) == self._owner:
                self.leads_back = True
            elif len(self._met) > MOST_OBJECTS:
                raise NotReplayableError(f"holds more than {MOST_OBJECTS:,} objects")
            else:
                todo += self._parts(obj, trusted)

    def _parts(self, obj: Any, trusted: bool) -> Iterable[Any]:
        kind = type(obj)
        if isinstance(obj, torch.Tensor):
            self._add_tensor(obj)
            return ()
        if isinstance(obj, type):
            self._add_users_class(obj) if trusted else self._add_class(obj)
            return ()
        if isinstance(obj, types.ModuleType):
            self._modules.append(obj)
            if not is_library(obj.__name__):
                self._add_whole(vars(obj), _UNREAD)  # the name of a setting may be computed
            return ()
        if kind in (tuple, frozenset, torch.Size):
            return obj
        if kind in (dict, collections.OrderedDict, collections.defaultdict):
            return self._add_whole(obj).seen.values()
        if kind in (list, set, collections.deque, types.CellType):
            return self._add_container(obj)
        if kind in (types.MethodType, types.BuiltinFunctionType, types.MethodWrapperType):
            return [obj.__self__, getattr(obj, "__func__", None)] if _is_bound_to_state(obj) else ()
        if kind in (property, classmethod, staticmethod):
            return [obj.fget if kind is property else obj.__func__]
        if kind is types.FunctionType:
            return self._function_parts(obj, trusted)
        if kind is functools.partial:
            return [obj.func, obj.args, obj.keywords]
        if kind is np.ndarray and obj.nbytes <= _MOST_BYTES and not obj.dtype.hasobject:
            self._add_reading(lambda: (obj.shape, obj.dtype, obj.tobytes()))
            return ()
        return self._instance_parts(obj, trusted)

    def _function_parts(self, function: Any, trusted: bool) -> Iterable[Any]:
        module = function.__globals__.get("__name__", "")
        if is_reviewed(module):
            return function.__closure__ or ()
        if not trusted and not is_declared(function.__code__):
            raise undeclared("holds the function", module, function.__qualname__)
        attributes = vars(function)
        self._add_container(function)  # its code and defaults can be replaced
        return [attributes, function.__closure__, function.__defaults__, function.__kwdefaults__]

    def _instance_parts(self, obj: Any, trusted: bool) -> Iterable[Any]:
        kind = type(obj)
        if isinstance(obj, torch.nn.Module) or (callable(obj) and not trusted):
            self._check_class(kind)
        for base in kind.__mro__[:-1]:
            is_native = isinstance(vars(base).get("__new__"), types.BuiltinFunctionType)
            if is_native and base not in (dict, list, tuple, set, collections.OrderedDict, types.SimpleNamespace):
                raise NotReplayableError(f"holds a {kind.__module__}.{kind.__qualname__}, whose state is not visible")
        self._add_users_class(kind)
        attributes = self._attributes(obj) if hasattr(obj, "__dict__") else ()
        own = getattr(obj, "__dict__", None)
        others = [part for part in self._add_container(obj) if part is not own and part is not kind]
        return [*attributes, *others]

    def _check_class(self, kind: type) -> None:
        is_covered = False
        for cls in kind.__mro__:
            is_covered |= is_declared(cls)
            if cls.__module__.startswith(f"{PACKAGE}.") or is_reviewed(f"{cls.__module__}.{cls.__qualname__}"):
                continue
            if not is_covered or is_library(cls.__module__):
                raise undeclared("runs the class", cls.__module__, cls.__qualname__)

    def _attributes(self, obj: Any) -> Iterable[Any]:
        unread = _UNREAD_IN_TENSORDICTS if isinstance(obj, TensorDictBase) else _UNREAD
        return self._add_whole(vars(obj), unread).seen.values()

    def _add_users_class(self, kind: type) -> None:
        """With all that it holds. Its methods are judged when they run."""
        self._add_class(kind)
        for cls in (cls for cls in kind.__mro__ if not is_library(cls.__module__)):
            for name, value in list(vars(cls).items()):
                if isinstance(value, types.FunctionType) or not (name in _UNREAD or name.startswith("__")):
                    self._walk([value], trusted=True)

    def _add_library_global(self, value: Any) -> None:
        """One level deep: registries, hooks and the objects that hold a mode, such as the exploration type."""
        if isinstance(value, type):
            self._add_class(value)
        elif isinstance(value, (*_UNCHANGING, types.ModuleType)) or callable(value) or id(value) in self._met:
            return
        elif isinstance(value, torch.Tensor):
            self._walk([value], trusted=False)
        elif isinstance(value, dict):
            self._look_up(value, list(value)) if value else self._add_whole(value)  # a memo may grow
        elif isinstance(value, list | set):
            self._add_container(value)
        elif isinstance(value, contextvars.ContextVar):
            self._add_reading(functools.partial(value.get, None))
        elif isinstance(value, threading.local):
            self._met.update({id(part): part for part in vars(value).values()})  # so that their ids stay theirs
            self._add_reading(functools.partial(_attributes_in_thread, value))
        elif hasattr(value, "__dict__") and not isinstance(value, property):
            for part in self._add_whole(vars(value)).seen.values():
                if isinstance(part, threading.local | contextvars.ContextVar):
                    self._add_library_global(part)
        self._met[id(value)] = value

    def _add_class(self, kind: type) -> None:
        for cls in kind.__mro__[:-1]:
            if id(cls) not in self._classes and not is_pythons(cls.__module__) and not cls.__flags__ & _IMMUTABLE:
                self._classes[id(cls)] = cls
                self._add_whole(gc.get_referents(vars(cls))[0], _UNREAD)  # the dict behind the proxy

    def _add_tensor(self, tensor: torch.Tensor) -> None:
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
            raise NotReplayableError(f"holds a tensor of the class {type(tensor).__name__}")
        if (
            tensor.layout != torch.strided
            or tensor.is_nested
            or torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        ):
            raise NotReplayableError("holds a tensor that is not dense")
        self.tensors.append(tensor)

    def _add_whole(self, source: dict[Any, Any], unread: frozenset[str] = frozenset()) -> _Entries:
        known = self._entries.get(id(source))
        if known is None or not known.whole:
            known = self._entries[id(source)] = _Entries(source, True, unread)
        return known

    def _look_up(self, source: dict[Any, Any], names: Iterable[Any]) -> list[Any]:
        if (entries := self._entries.get(id(source))) is None:
            entries = self._entries[id(source)] = _Entries(source, False)
        found = [
            source.get(name, _ABSENT) if entries.whole else entries.seen.setdefault(name, source.get(name, _ABSENT))
            for name in names
        ]
        return [value for value in found if value is not _ABSENT]

    def _add_container(self, container: Any) -> list[Any]:
        contents = gc.get_referents(container)
        self._containers += container, _BETWEEN
        self._contents += *contents, _ABSENT
        return contents

    def _add_reading(self, read: Callable[[], Any]) -> None:
        self._readings.append((read, read()))


def _attributes_in_thread(local: threading.local) -> list[Any]:
    return [*(own := vars(local)), *map(id, own.values())]


def _is_bound_to_state(method: Any) -> bool:
    """A function that pybind11 has made is bound to its own description."""
    return type(method.__self__).__module__ != "pybind11_builtins"
