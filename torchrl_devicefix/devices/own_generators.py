"""Having one thread's operators draw from given generators, while the others go on with the process's."""

from __future__ import annotations

import functools
import os
from typing import Any

import torch
from tensordict import MemoryMappedTensor
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode, _pop_mode_temporarily


class DrawingFrom(TorchDispatchMode):
    """torch keeps its modes for each thread, and its default generators for the whole process."""

    supports_higher_order_operators = True

    def __init__(self, generators: dict[str, torch.Generator]) -> None:
        super().__init__()
        self._generators, self._process = generators, os.getpid()  # a forked worker inherits the mode
        _step_aside_for_mapped_tensors()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (overload := _with_generator(func)) is None or self._process != os.getpid():
            return func(*args, **kwargs)
        values = [*args, *kwargs.values()]
        device = kwargs.get("device") or next((own.device for own in values if isinstance(own, torch.Tensor)), "cpu")
        generator = self._generators.get(str(torch.empty(0, device=device).device))  # with its index
        if generator is None or any(isinstance(own, torch.Generator) for own in values):
            return func(*args, **kwargs)
        return overload(*args, **{**kwargs, "generator": generator})


@functools.cache
def _with_generator(func: Any) -> Any:
    """The overload of an operator that draws which takes a generator beside the same arguments, if it has one."""
    if torch.Tag.nondeterministic_seeded not in getattr(func, "tags", ()):
        return None

    def arguments(overload: Any) -> list[tuple[str, str]]:
        return [(own.name, str(own.type)) for own in overload._schema.arguments if own.name != "generator"]

    overloads = (getattr(func.overloadpacket, name) for name in func.overloadpacket.overloads())
    taking = (own for own in overloads if any(argument.name == "generator" for argument in own._schema.arguments))
    return next((own for own in taking if arguments(own) == arguments(func)), None)


def has_generators(device: str) -> bool:
    """A backend may have a default stream, and no way to make another."""
    try:
        torch.Generator(device)
    except RuntimeError:
        return False
    return True


@functools.cache
def _step_aside_for_mapped_tensors() -> None:
    """Their constructor, which each slice calls, fails under any mode. It draws nothing."""
    stock = MemoryMappedTensor.__new__

    @functools.wraps(stock)
    def new(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not isinstance(_get_current_dispatch_mode(), DrawingFrom):
            return stock(*args, **kwargs)
        with _pop_mode_temporarily():
            return new(*args, **kwargs)

    MemoryMappedTensor.__new__ = staticmethod(new)  # type: ignore[method-assign, assignment]
