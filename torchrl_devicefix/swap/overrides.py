"""The decorators that declare an override, and how one is put on an upstream class and taken off again."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable
from types import ModuleType
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

from torchrl_devicefix.swap.catalogue import PACKAGE, Fix, name_of

Upstream = Callable[..., Any]
"""The original method, bound. Every override receives it after ``self``."""

_P = ParamSpec("_P")
_R = TypeVar("_R")
_S = TypeVar("_S")
_C = TypeVar("_C", bound=type)
_F = TypeVar("_F", bound=Callable[..., Any])

ABSENT: Any = object()
overrides_of: defaultdict[str, list[Override]] = defaultdict(list)
# Keyed by identity: functools.wraps would copy a marker attribute onto other people's wrappers.
_mounted: dict[int, Override] = {}
_on_drop_ins: dict[int, Any] = {}
# What each wrapper calls. Not in its closure, which torch.compile cannot read for an object built inside a graph.
_routes: dict[int, tuple[Callable[..., Any], Callable[[], Callable[..., Any]], Callable[[], bool]]] = {}


def stock_attribute(target: type | ModuleType, name: str) -> Any:
    """What ``name`` would resolve to without the plugin, or ``ABSENT``."""
    for holder in target.__mro__ if isinstance(target, type) else (target,):
        entry = own_stock_attribute(holder, name)
        if entry is not ABSENT:
            return entry
    return ABSENT


def own_stock_attribute(holder: type | ModuleType, name: str) -> Any:
    """Like ``stock_attribute``, without inheritance."""
    entry = vars(holder).get(name, ABSENT)
    while id(entry) in _mounted:
        entry = _mounted[id(entry)].covered
    return ABSENT if id(entry) in _on_drop_ins else entry


def function_of(entry: Any) -> Any:
    """The plain function inside a property, classmethod or staticmethod."""
    return entry.fget if isinstance(entry, property) else getattr(entry, "__func__", entry)


class Override:
    """One of our functions, aimed at one attribute of an upstream class or module."""

    def __init__(self, target: type | ModuleType, name: str, body: Callable[..., Any]) -> None:
        self.target, self.name, self.body = target, name, body
        self.owner: type | None = None  # our subclass that declares it
        self.live = False  # the swap runs the body
        self.usable = True  # upstream is what the body was written for
        self.covered: Any = ABSENT
        self._original = own_stock_attribute(target, name)
        self._entry: Any = None
        self._below: Callable[..., Any] = body

    def switch(self, live: bool) -> None:
        """Turn the override on or off on the upstream class."""
        self.live = live
        if id(self._entry) in _mounted and self._was_overwritten():
            del _mounted[id(self._entry)]
        if live and id(self._entry) not in _mounted:
            self._mount()
        elif not live:
            self._peel()

    def drop_in_entry(self, owner: type) -> Any:
        """The attribute for our subclass. It leaves the work to a live swap, so that a fix runs once."""
        if stock_attribute(self.target, self.name) is ABSENT:
            return ABSENT
        inherited = self._inherited(owner)
        return self._wrap(owner, lambda: inherited, lambda: self.usable and not self.live)

    def _was_overwritten(self) -> bool:
        """Whether upstream's own attribute was put back over this one, as by the end of an older monkey-patch."""
        entry = vars(self.target).get(self.name, ABSENT)
        while entry is not self._entry and id(entry) in _mounted:
            entry = _mounted[id(entry)].covered
        return entry is self._original

    def _mount(self) -> None:
        self.covered = vars(self.target).get(self.name, ABSENT)
        self._below = self._inherited(self.target) if self.covered is ABSENT else function_of(self.covered)
        if self._entry is None:  # made once, so that copies which others took of it follow every switch
            self._entry = self._upstream_entry()
        _mounted[id(self._entry)] = self
        setattr(self.target, self.name, self._entry)

    def _peel(self) -> None:
        """Remove idle overrides from the top. One under another wrapper stays and passes calls on."""
        while (top := _mounted.get(id(vars(self.target).get(self.name)))) is not None and not top.live:
            del _mounted[id(top._entry)]
            if top.covered is ABSENT:
                delattr(self.target, self.name)
            else:
                setattr(self.target, self.name, top.covered)

    def _upstream_entry(self) -> Any:
        return self._wrap(self.target, lambda: self._below, lambda: self.live)

    def _inherited(self, holder: Any) -> Callable[..., Any]:
        name, stock = self.name, stock_attribute(self.target, self.name)
        if isinstance(stock, property):
            return lambda obj: getattr(super(holder, obj), name)
        if isinstance(stock, staticmethod):
            return lambda *args, **kwargs: getattr(super(holder, holder), name)(*args, **kwargs)
        return lambda obj, /, *args, **kwargs: getattr(super(holder, obj), name)(*args, **kwargs)

    def _wrap(self, holder: Any, below: Callable[[], Callable[..., Any]], runs: Callable[[], bool]) -> Any:
        stock, route = stock_attribute(self.target, self.name), len(_routes)
        _routes[route] = self.body, below, runs

        def method(obj: Any, /, *args: Any, **kwargs: Any) -> Any:
            body, below, runs = _routes[route]
            if runs():  # partial, because torch.compile cannot trace types.MethodType
                return body(obj, functools.partial(below(), obj), *args, **kwargs)
            return below()(obj, *args, **kwargs)

        def function(*args: Any, **kwargs: Any) -> Any:
            body, below, runs = _routes[route]
            return body(below(), *args, **kwargs) if runs() else below()(*args, **kwargs)

        unbound = isinstance(holder, ModuleType) or isinstance(stock, staticmethod)
        wrapper: Any = functools.wraps(function_of(stock))(function if unbound else method)
        vars(wrapper).pop("__isabstractmethod__", None)
        # Pickle finds a function by these names. A method without __name__ to match cannot be pickled bound.
        wrapper.__name__ = self.name
        # torch.compile limits recompilations per code object, which all overrides would otherwise share.
        wrapper.__code__ = wrapper.__code__.replace(co_name=self.name)
        if isinstance(holder, type):
            wrapper.__module__, wrapper.__qualname__ = holder.__module__, f"{holder.__qualname__}.{self.name}"
        else:
            wrapper.__module__, wrapper.__qualname__ = holder.__name__, self.name
        if isinstance(stock, property):
            return stock.getter(wrapper)
        return type(stock)(wrapper) if isinstance(stock, classmethod | staticmethod) else wrapper


class Addition(Override):
    """An attribute that upstream lacks."""

    def drop_in_entry(self, owner: type) -> Any:
        return self.body

    def _upstream_entry(self) -> Any:
        # A second object, so that the mounted attribute can be told from the drop-in's own.
        body = self.body
        if isinstance(body, property):
            return property(body.fget, body.fset, body.fdel)
        return functools.wraps(body)(lambda *args, **kwargs: body(*args, **kwargs))


class _Declaration:
    """Stands in a class body until the class exists and the upstream class can be read off its bases."""

    def __init__(self, kind: type[Override], fix: Fix | str, body: Callable[..., Any]) -> None:
        self.kind, self.fix_name, self.body = kind, name_of(fix), body

    def __set_name__(self, owner: type, name: str) -> None:
        target = next(base for base in owner.__mro__[1:] if base.__module__.partition(".")[0] != PACKAGE)
        override = self.kind(target, name, self.body)
        override.owner = owner
        overrides_of[self.fix_name].append(override)
        entry = override.drop_in_entry(owner)
        if entry is ABSENT:
            delattr(owner, name)
        else:
            _on_drop_ins[id(entry)] = entry
            setattr(owner, name, entry)


def fix(
    name: Fix | str,
) -> Callable[[Callable[Concatenate[_S, Upstream, _P], _R]], Callable[Concatenate[_S, _P], _R]]:
    """Make a method of a drop-in subclass part of the fix ``name``.

    The method takes ``upstream`` after ``self``. It also runs on instances of the upstream class, so it can
    use neither ``super()`` nor other attributes of the subclass. If upstream's attribute is a property (its
    getter), a classmethod or a staticmethod, the override becomes one without a further decorator.
    """
    return lambda body: cast(Any, _Declaration(Override, name, body))


def adds(name: Fix | str) -> Callable[[_F], _F]:
    """Make a method or property that upstream lacks part of the fix ``name``. It takes no ``upstream``."""
    return lambda body: cast(Any, _Declaration(Addition, name, body))


def shared(**declarations: Any) -> Callable[[_C], _C]:
    """A class decorator for what ``fix`` and ``adds`` return, where several classes would list the same overrides."""

    def declare(owner: _C) -> _C:
        for name, declaration in declarations.items():
            setattr(owner, name, declaration)
            declaration.__set_name__(owner, name)
        return owner

    return declare


def add_function(name: Fix | str, attribute: str, target: type, body: Callable[..., Any]) -> None:
    """``adds`` for a class that no drop-in stands for."""
    overrides_of[name_of(name)].append(Addition(target, attribute, body))


def fix_function(name: Fix | str, attribute: str, *modules: ModuleType) -> Callable[[_F], _F]:
    """Wrap the function ``attribute`` in each module that holds it. The override takes ``upstream`` first."""

    def register(body: _F) -> _F:
        overrides_of[name_of(name)].extend(Override(module, attribute, body) for module in modules)
        return body

    return register
