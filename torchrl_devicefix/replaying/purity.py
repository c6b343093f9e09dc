"""Whose code may be left out of a replay: the libraries' that we have reviewed, and what the user has declared."""

from __future__ import annotations

import functools
import inspect
import sys
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from torchrl_devicefix.swap.catalogue import PACKAGE

_T = TypeVar("_T", bound=Callable[..., Any])

# Each name covers the modules under it. Their code depends on its arguments, attributes and globals alone.
_REVIEWED = (
    "tensordict",
    *(f"torchrl.{name}" for name in ("_utils", "objectives", "modules", "data.tensor_specs", "data.utils")),
    *(f"torchrl.envs.{name}" for name in ("common", "utils", "model_based")),
    *(f"torch.nn.{name}" for name in ("modules", "functional", "parameter", "_reduction", "utils.parametrize")),
    *(f"torch.nn.utils.{name}" for name in ("parametrizations", "stateless", "_named_member_accessor")),
    *(f"torch.autograd.{name}" for name in ("function", "grad_mode", "profiler")),
    *(f"torch.utils.{name}" for name in ("_contextlib", "_pytree", "_device", "_python_dispatch", "hooks", "weak")),
    *(f"torch.{name}" for name in ("distributions", "functional", "overrides", "compiler", "_tensor", "_functorch")),
    *(
        f"torch.{name}"
        for name in ("_jit_internal", "_ops", "_VF", "_utils", "jit._trace", "types", "torch_version", "_library")
    ),
    "torch.amp.autocast_mode",
    *(
        f"{PACKAGE}.{name}"
        for name in ("swap", "objectives", "modules", "devices", "replaying", "envs", "collectors.exploration_type")
    ),
    *(
        f"torch.{name}"
        for name in ("_export.utils", "_refs", "fx.experimental.symbolic_shapes", "utils._config_module")
    ),
    *(f"{PACKAGE}.simulation.watch", "pyvers", "importlib._bootstrap"),
    *("abc", "_collections_abc", "collections", "contextlib", "copy", "copyreg", "dataclasses", "enum", "functools"),
    *("inspect", "numbers", "operator", "types", "typing", "weakref", "_weakrefset", "builtins"),
)
# Transformers take other kernels while they are watched. The others talk to threads, servers or compilers.
_EXCEPTED = (
    *(f"torch.nn.modules.{name}" for name in ("transformer", "activation.MultiheadAttention")),
    *(f"torchrl.modules.{name}" for name in ("inference_server", "llm.backends", "tensordict_module._rnn_triton")),
    *(f"tensordict.{name}" for name in ("nn.cudagraphs", "persistent", "memmap", "store")),
)
_declared: weakref.WeakSet[Any] = weakref.WeakSet()
_declared_code: weakref.WeakValueDictionary[int, types.CodeType] = weakref.WeakValueDictionary()
# Functions of ours whose answer a replay checks by calling them again.
questions: dict[types.CodeType, Callable[..., Any]] = {}
on_declaring: list[Callable[[], None]] = []


class NotReplayableError(Exception):
    """The message goes on from the name of the call: "SACLoss ..."."""


def reason_for(error: Exception) -> str:
    """Whatever goes wrong in recording a call, the call itself must go on."""
    return str(error) if isinstance(error, NotReplayableError) else f"could not be recorded: {error!r}"


def declare_pure(target: _T) -> _T:
    """Let calls that run this class or function be replayed. It also works as a decorator.

    You promise that its results depend only on its arguments, its attributes, the globals that it names and torch's
    random numbers, and that it does nothing but compute with torch. A replay does not run its Python code. The
    declaration covers its base classes and the functions that it calls, and not its subclasses or its submodules.

    Raises:
        TypeError: ``target`` is an instance, and not a class or a Python function.
    """
    if not isinstance(target, type | types.FunctionType):
        raise TypeError(f"declare_pure takes a class or a Python function, but got a {type(target).__name__} object.")
    _declared.add(target)
    for function in _functions_of(target):
        _declared_code[id(function.__code__)] = function.__code__
    for action in on_declaring:
        action()
    return target


def asked_again(function: _T) -> _T:
    """Mark a function of ours that answers from the values of tensors. It takes positional arguments alone."""
    questions[function.__code__] = function
    return function


@functools.cache
def is_reviewed(name: str) -> bool:
    """``name`` is that of a module, or of something in it."""
    dotted = f"{name}."
    return any(dotted.startswith(f"{own}.") for own in _REVIEWED) and not any(
        dotted.startswith(f"{own}.") for own in _EXCEPTED
    )


def is_library(module: str) -> bool:
    """No declaration covers such code."""
    package = module.partition(".")[0]
    return package in ("torch", "torchrl", "tensordict", PACKAGE) or is_pythons(module)


def is_pythons(module: str) -> bool:
    return module != "__main__" and module.partition(".")[0] in sys.stdlib_module_names


def is_declared(target: Any) -> bool:
    return id(target) in _declared_code if isinstance(target, types.CodeType) else target in _declared


def undeclared(kind: str, module: str, name: str) -> NotReplayableError:
    if is_library(module):
        return NotReplayableError(f"{kind} {module}.{name}, which cannot be replayed")
    remedy = f"if it is pure, say so with {PACKAGE}.declare_pure"
    return NotReplayableError(f"{kind} {module}.{name}, which is not reviewed code; {remedy}")


def _functions_of(target: Any) -> Iterator[types.FunctionType]:
    """With those under decorators, properties, classmethods and staticmethods."""
    holders = target.__mro__ if isinstance(target, type) else ()
    own = [cls for cls in holders if not is_library(cls.__module__)]
    for entry in [value for cls in own for value in vars(cls).values()] if holders else [target]:
        layer = getattr(entry, "fget", None) or getattr(entry, "func", None) or getattr(entry, "__func__", entry)
        while inspect.isfunction(layer):
            if not is_library(layer.__globals__.get("__name__", "")):
                yield layer
            layer = getattr(layer, "__wrapped__", None)
