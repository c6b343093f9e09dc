"""The members of an object as one dict: its attributes, its items, or what a function or a tensor is made of."""

from __future__ import annotations

import contextlib
import functools
import gc
from collections import defaultdict, deque
from collections.abc import Collection, Iterable
from types import FunctionType
from typing import Any

import numpy as np

from torchrl_devicefix.simulation import libraries, memory, set_layout
from torchrl_devicefix.simulation.kinds import DICT_VIEWS, Kind, kind_of, traits_of
from torchrl_devicefix.state.classes import imported, is_a
from torchrl_devicefix.state.transaction import on_failure

Members = dict[Any, Any]
# Beside the items of a container.
ATTRIBUTES, FACTORY, LAYOUT = "\0attributes", "\0factory", "\0layout"
WITH_NAMES = frozenset((Kind.OBJECT, Kind.DECLARED, Kind.CLASS))


def attributes(obj: Any) -> dict[str, Any]:
    """An object's own attributes, slots included. Wrappers forward ``getattr``, which this avoids."""
    found: dict[str, Any] = {}
    for name in traits_of(type(obj)).slots:
        with contextlib.suppress(AttributeError):
            found[name] = object.__getattribute__(obj, name)
    if type(obj).__dictoffset__:
        found.update(object.__getattribute__(obj, "__dict__"))
    return found


def members(obj: Any, kind: Kind, left_out: Collection[str] = ()) -> Members:
    if kind in WITH_NAMES:
        found = _class_attributes(obj) if kind is Kind.CLASS else attributes(obj)
        for name in (*found.keys() & traits_of(obj if kind is Kind.CLASS else type(obj)).unwatched, *left_out):
            found.pop(name, None)
        return _of_libraries(found) if kind is Kind.DECLARED else found
    match kind:
        case Kind.MAPPING:
            return _with_extras(obj, dict(obj) if type(obj) is dict else dict(_base_of(obj).items(obj)))
        case Kind.SEQUENCE | Kind.FROZEN:
            return _with_extras(obj, dict(enumerate(_items_of(obj))))
        case Kind.VIEW:
            return {"base": memory.root_of(obj)}
        case Kind.TENSOR:
            grad = obj.grad if obj.is_leaf else None
            layout = memory.layout_of(obj)
            return {
                "storage": obj.untyped_storage(),
                "layout": layout,
                "requires_grad": obj.requires_grad,
                "grad": grad,
                ATTRIBUTES: vars(obj) or None if _is_plain_tensor(obj) else None,
            }
        case Kind.STREAM if not libraries.is_library(type(obj)) and type(obj).__dictoffset__:
            return {ATTRIBUTES: vars(obj)}
        case Kind.CALLABLE:
            return _of_callable(obj)
        case Kind.CELL:
            with contextlib.suppress(ValueError):  # an empty one
                return {"value": obj.cell_contents}
    return {}


def write_members(obj: Any, kind: Kind, new: Members, old: Members) -> None:
    """Give an object, whose members are ``old``, these instead. A failed transaction takes that back."""
    on_failure(set_members, obj, kind, old, new)
    set_members(obj, kind, new, old)


def set_members(obj: Any, kind: Kind, new: Members, old: Members) -> None:
    if kind in WITH_NAMES:
        _set_attributes(obj, kind, new, old)
    elif kind is Kind.TENSOR:
        _set_tensor(obj, new, old)
    elif kind is Kind.CELL:
        setattr(obj, "cell_contents", new["value"]) if new else delattr(obj, "cell_contents")
    elif kind in (Kind.MAPPING, Kind.SEQUENCE):
        _set_items(obj, dict(new))
    else:
        raise ValueError(f"a {type(obj).__name__} cannot be changed")


def _base_of(container: Any) -> Any:
    """The built-in class, whose methods run none of a subclass's code. ``None`` for a row of numbers."""
    built_in = (base for base in type(container).__mro__ if base.__module__ in ("builtins", "collections"))
    return next((base for base in built_in if base.__name__ != "Counter" and "__iter__" in vars(base)), None)


def _items_of(sequence: Any) -> Iterable[Any]:
    if isinstance(sequence, np.ndarray):
        return sequence.flat
    return sequence if (base := _base_of(sequence)) is None else base.__iter__(sequence)


def _with_extras(container: Any, items: Members) -> Members:
    if type(container) not in (dict, list, tuple):
        if isinstance(container, defaultdict):
            items[FACTORY] = container.default_factory
        elif isinstance(container, set):
            items[LAYOUT] = set_layout.layout_of(container)
        if type(container).__dictoffset__ and ((own := getattr(container, "__dict__", None)) is container or own):
            items[ATTRIBUTES] = own
    return items


def _class_attributes(cls: type) -> Members:
    own = {name: value for name, value in vars(cls).items() if not name.startswith(("__", "_abc_"))}
    return {
        name: value for name, value in own.items() if not (hasattr(type(value), "__get__") or isinstance(value, type))
    }


def _of_libraries(found: Members) -> Members:
    """A declaration need not repeat the streams and the engines, which a base class often keeps."""
    return {name: value for name, value in found.items() if kind_of(value) in (Kind.STREAM, Kind.ENGINE)}


def _of_callable(code: Any) -> Members:
    if isinstance(code, DICT_VIEWS):
        return {"dict": gc.get_referents(code)[0]}
    if isinstance(code, functools.partial):
        return {
            "function": code.func,
            "arguments": code.args,
            "keywords": code.keywords,
            ATTRIBUTES: vars(code) or None,
        }
    if not isinstance(code, FunctionType):
        return {"self": code.__self__, "function": getattr(code, "__func__", None)}
    cells = dict(zip(code.__code__.co_freevars, code.__closure__ or (), strict=True))
    return {**cells, "\0defaults": code.__defaults__, ATTRIBUTES: vars(code) or None}


def _set_attributes(obj: Any, kind: Kind, new: Members, old: Members) -> None:
    """Past ``__setattr__`` and properties, which may refuse or do more."""
    slots = traits_of(type(obj)).slots
    own = object.__getattribute__(obj, "__dict__") if kind is not Kind.CLASS and type(obj).__dictoffset__ else None
    base: Any = type if kind is Kind.CLASS else object
    for name in old.keys() - new.keys():
        base.__delattr__(obj, name) if own is None or name in slots else own.pop(name, None)
    for name, value in new.items():
        base.__setattr__(obj, name, value) if own is None or name in slots else own.__setitem__(name, value)
    if own and own.get("_cache") and is_a(obj, "tensordict.base", "TensorDictBase"):
        own["_cache"] = None


def _set_tensor(tensor: Any, new: Members, old: Members) -> None:
    if new["storage"] is not old.get("storage") or new["layout"] != old.get("layout"):
        tensor.data = memory.as_tensor(new["storage"], new["layout"])
    if tensor.is_leaf:
        tensor.requires_grad_(new["requires_grad"]).grad = new["grad"]
    if new[ATTRIBUTES] is not old.get(ATTRIBUTES):
        tensor.__dict__ = {} if new[ATTRIBUTES] is None else new[ATTRIBUTES]


def _is_plain_tensor(tensor: Any) -> bool:
    """A subclass may keep its machinery in its attributes."""
    return type(tensor) in (imported("torch", "Tensor"), imported("torch.nn", "Parameter"))


def _set_items(container: Any, items: Members) -> None:
    if ATTRIBUTES in items:
        object.__setattr__(container, "__dict__", items.pop(ATTRIBUTES))
    if FACTORY in items:
        container.default_factory = items.pop(FACTORY)
    if isinstance(container, np.ndarray):
        for index, item in items.items():
            container[np.unravel_index(index, container.shape)] = item
        return
    if (base := _base_of(container)) is None:
        container[:] = list(items.values())
        return
    base.clear(container)
    if isinstance(container, dict):
        for key, item in items.items():
            base.__setitem__(container, key, item)
    elif (layout := items.pop(LAYOUT, None)) is not None:
        set_layout.lay_out(container, items.values(), layout)
    else:
        (base.extend if isinstance(container, list | deque) else base.update)(container, items.values())


def has_hooks(obj: Any) -> bool:
    return is_a(obj, "torch.nn", "Module") and any(map(vars(obj).get, libraries.MODULE_HOOKS))
