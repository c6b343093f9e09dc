"""What the source of a user's own class does with its attributes. A class without source shows nothing."""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
import sys
import textwrap
from collections.abc import Iterator
from types import FunctionType

_LIBRARIES = {"gymnasium", "gym", "dm_control", "dm_env", "mujoco", "numpy", "torch", "torchrl", "ale_py"}
_DRAWS = {
    *("uniform", "normal", "standard_normal", "multivariate_normal", "gauss", "rand", "randn", "random"),
    *("random_sample", "randint", "randrange", "integers", "choice", "choices", "sample", "permutation", "randperm"),
    *("beta", "binomial", "dirichlet", "exponential", "lognormal", "poisson", "shuffle"),
}


@functools.lru_cache(maxsize=1024)
def drawn(cls: type) -> frozenset[str]:
    """The attributes that the constructor draws at random, or works out from such a draw."""
    functions, random = _functions(cls), set[str]()
    drawing = _DRAWS | {function.name for function in functions if not _DRAWS.isdisjoint(_called(function))}
    statements = [node for function in _of_constructor(cls) for node in ast.walk(function)]
    for node in statements * 3:  # a draw may pass through a few variables
        if isinstance(node, ast.Call) and _name(node.func) == "shuffle" and node.args:
            random.add(ast.unparse(node.args[0]))
        elif isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign) and node.value is not None:
            read = {ast.unparse(part) for part in ast.walk(node.value) if isinstance(part, ast.Name | ast.Attribute)}
            if drawing.intersection(_called(node.value)) or random & read:
                random.update(map(ast.unparse, _targets(node)))
    return frozenset(name.removeprefix("self.") for name in random if name.startswith("self."))


@functools.lru_cache(maxsize=1024)
def constants(cls: type) -> frozenset[str]:
    """The attributes that only the constructor sets."""
    return frozenset(name for function in _of_constructor(cls) for name in _set_in(function)) - written(cls)


@functools.lru_cache(maxsize=1024)
def written(cls: type) -> frozenset[str]:
    """The attributes, of any object, that its other methods assign to, whole or in part."""
    others = (function for function in _functions(cls) if function.name != "__init__")
    return frozenset(name for function in others for name in _set_in(function))


@functools.lru_cache(maxsize=1024)
def _functions(cls: type) -> list[ast.FunctionDef]:
    found = []
    for base in cls.__mro__:
        package = str(getattr(base, "__module__", "")).partition(".")[0]
        for method in () if package in _LIBRARIES or package in sys.stdlib_module_names else vars(base).values():
            if isinstance(method, FunctionType):
                with contextlib.suppress(OSError, TypeError, SyntaxError):
                    found += ast.parse(textwrap.dedent(inspect.getsource(method))).body
    return [node for node in found if isinstance(node, ast.FunctionDef)]


def _of_constructor(cls: type) -> list[ast.FunctionDef]:
    """With the methods that it calls."""
    names = {"__init__"}
    while True:
        reached = [function for function in _functions(cls) if function.name in names]
        if (called := {name for function in reached for name in _called(function)}) <= names:
            return reached
        names |= called


def _set_in(function: ast.FunctionDef) -> set[str]:
    return {target.attr for target in _targets(function) if isinstance(target, ast.Attribute)}


def _targets(tree: ast.AST) -> Iterator[ast.AST]:
    """Such as ``self.grid`` for ``self.grid[x][y] += 1``."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Name | ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store):
            while isinstance(node, ast.Subscript):
                node = node.value
            yield node


def _called(tree: ast.AST) -> set[str]:
    return {_name(node.func) for node in ast.walk(tree) if isinstance(node, ast.Call)}


def _name(function: ast.AST) -> str:
    return getattr(function, "attr", None) or getattr(function, "id", "")
