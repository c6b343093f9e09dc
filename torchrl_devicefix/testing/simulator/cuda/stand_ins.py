"""Replacements for PyTorch's functions and classes that still count as the originals."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.jit._builtins


class Function:
    """Takes the place of one of PyTorch's built-in functions.

    It equals that function, because ``__torch_function__`` is handed the original, and looks it up in tables that
    were filled with whichever of the two ``torch`` held at the time.
    """

    def __init__(self, stock: Callable[..., Any], call: Callable[..., Any], module: Any, name: str) -> None:
        functools.update_wrapper(self, stock, updated=())
        self.stock, self._call = stock, call
        self.__module__, self.__qualname__ = module.__name__, name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        return self._call(self.stock, *args, **kwargs)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self.stock

    def __hash__(self) -> int:
        return hash(self.stock)

    def __repr__(self) -> str:
        return repr(self.stock)

    def __reduce__(self) -> str:
        return self.__qualname__


#: Each replacement, by the function that it replaces.
functions: dict[Any, Function] = {}


def wrap_function(module: Any, name: str, call: Callable[..., Any]) -> None:
    """Have ``module.name(...)`` run ``call(original, ...)``."""
    stock = getattr(module, name)
    functions[stock] = function = Function(stock, call, module, name)
    if operator := torch.jit._builtins._find_builtin(stock):
        torch.jit._builtins._register_builtin(function, operator)
    setattr(module, name, function)


def wrap_method(cls: type, name: str, call: Callable[..., Any]) -> None:
    """Have ``instance.name(...)`` run ``call(original, instance, ...)``."""
    stock = getattr(cls, name)

    @functools.wraps(stock)
    def method(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        return call(stock, *args, **kwargs)

    if stock in (allowed := torch.nn.parameter.UninitializedTensorMixin._allowed_methods):  # type: ignore[attr-defined]
        allowed.append(method)
    setattr(cls, name, method)


def wrap_class(name: str, make: Callable[..., Any]) -> None:
    """Have ``torch.name(...)`` run ``make(original, ...)``. The original's instances pass for the new class's."""
    stock = getattr(torch, name)

    class Covers(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            return make(stock, *args, **kwargs) if cls is stand_in else super().__call__(*args, **kwargs)

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, stock) if cls is stand_in else super().__instancecheck__(instance)

        def __subclasscheck__(cls, subclass: type) -> bool:
            return (cls is stand_in and issubclass(subclass, stock)) or super().__subclasscheck__(subclass)

        def __eq__(cls, other: object) -> bool:
            return other is cls or (cls is stand_in and other is stock)

        def __hash__(cls) -> int:
            return hash(stock)

        def __getattr__(cls, attribute: str) -> Any:
            return getattr(stock, attribute)

    bases = () if name == "device" else (stock,)  # torch.device is final
    stand_in = Covers(name, bases, {"__module__": "torch", "__doc__": stock.__doc__})
    setattr(torch, name, stand_in)
