"""The functions that a loss keeps as attributes, above all its vmap callers, which close over a network."""

from __future__ import annotations

import functools
from collections.abc import Callable
from copy import deepcopy
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import nn
from torchrl.objectives import utils

_VMAP_OPTIONS = {"in_dims", "out_dims", "randomness", "chunk_size"}


def is_local_function(value: object) -> bool:
    if not isinstance(value, FunctionType):
        return False
    # torch.vmap(self.method) takes the method's name.
    return "<" in value.__qualname__ or isinstance(getattr(value, "__wrapped__", None), MethodType | nn.Module)


def map_functions(value: Any, convert: Callable[[FunctionType], object]) -> Any:
    """Convert a local function, or those in a list, tuple or dict. A value without any is returned as it is."""
    if is_local_function(value):
        return convert(value)
    if type(value) not in (list, tuple, dict):
        return value
    items = list(value.values() if isinstance(value, dict) else value)
    if not any(map(is_local_function, items)):
        return value
    items = [convert(item) if is_local_function(item) else item for item in items]
    return dict(zip(value, items, strict=True)) if isinstance(value, dict) else type(value)(items)


def variables_of(function: FunctionType) -> dict[str, Any]:
    variables = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            variables[name] = cell.cell_contents
        except ValueError:  # never assigned
            continue
    return variables


def copy_closure(function: FunctionType, own: set[int], memo: dict[int, Any]) -> FunctionType:
    """Point a function at the copies of the objects ``own``. ``deepcopy`` would share it with the original."""
    if id(function) in memo:
        return memo[id(function)]
    memo[id(function)] = function
    changed = {}
    new: object
    for name, value in variables_of(function).items():
        if isinstance(value, FunctionType):
            new = copy_closure(value, own, memo) if is_local_function(value) else value
        else:
            holder = value.__self__ if isinstance(value, MethodType) else value
            new = deepcopy(value, memo) if id(holder) in own else value
        if new is not value:
            changed[name] = CellType(new)
    if not changed:
        return function
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    closure = tuple(changed.get(name, cell) for name, cell in cells)
    twin = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, closure)
    twin.__kwdefaults__ = function.__kwdefaults__
    twin.__name__, twin.__qualname__, twin.__module__ = function.__name__, function.__qualname__, function.__module__
    vars(twin).update({name: memo.get(id(value), value) for name, value in vars(function).items()})
    memo[id(function)] = twin
    return twin


def vmap_recipe(function: FunctionType) -> Callable[[], object] | None:
    """The call of torchrl's ``_vmap_func`` that made the function, if one did."""
    outer = variables_of(function)
    inner = outer.get("func")
    if not isinstance(inner, FunctionType) or not inner.__qualname__.startswith("_vmap_func.<locals>"):
        return None
    looped = function.__globals__ is vars(utils)
    if looped:
        options = dict(function.__kwdefaults__ or {})
    elif outer.keys() >= _VMAP_OPTIONS:
        options = {name: outer[name] for name in sorted(_VMAP_OPTIONS)}
    else:
        return None
    called = variables_of(inner)
    return functools.partial(utils._vmap_func, called["module"], func=called["func"], pseudo_vmap=looped, **options)
