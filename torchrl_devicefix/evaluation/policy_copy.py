"""The copy of a policy that an evaluation runs: a deep copy, which shares what cannot or need not be copied."""

from __future__ import annotations

import contextlib
import copy
import functools
import gc
import warnings
from collections.abc import Container
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torchrl.data import TensorSpec
from torchrl.envs import EnvBase, Transform

from torchrl_devicefix.simulation.kinds import SIMPLE, Kind, is_never_copied, kind_of
from torchrl_devicefix.simulation.memory import root_of
from torchrl_devicefix.simulation.streams import walk
from torchrl_devicefix.state.classes import is_a
from torchrl_devicefix.workers.gym_layers import is_gym
from torchrl_devicefix.workers.nesting import batched_base, innermost_here

_LIBRARIES = ("torch.", "torchrl.", "tensordict.", "torchrl_devicefix.")
_CODE = (FunctionType, MethodType, functools.partial)


def copy_of(policy: Any, env: Any = None) -> Any:
    """The policy itself if it is a plain function, or with a warning if it refuses to be copied."""
    if policy is None or isinstance(policy, FunctionType | functools.partial):
        return policy
    try:
        with torch.inference_mode(False), torch.no_grad():
            return _Copier(policy.__self__ if isinstance(policy, MethodType) else policy, _held_by(env)).copy(policy)
    except Exception as error:
        warnings.warn(
            f"The evaluation runs the policy itself, since copy.deepcopy fails on it ({error!r}). Training waits for "
            "it, and keeps what it does to plain attributes. Give the policy a __deepcopy__ to avoid that.",
            stacklevel=2,
        )
        return policy


def take_over(shell: nn.Module, fresh: nn.Module) -> None:
    """Make an earlier copy, which a collector holds, into a later one. Compiled code keeps the memory that it reads."""
    old = {**dict(shell.named_parameters()), **dict(shell.named_buffers())}
    with torch.no_grad():
        for name, new in (*fresh.named_parameters(), *fresh.named_buffers()):
            own = old.get(name)
            if (
                own is not None
                and own is not new
                and not (is_lazy(own) or is_lazy(new))
                and _layout(own) == _layout(new)
            ):
                new.data = own.data.copy_(new)
    object.__setattr__(shell, "__dict__", vars(fresh))


def leads_to(start: object, wanted: Container[int]) -> bool:
    """Whether one of these ids can be reached through attributes, closures or the globals that a function names."""
    seen, pending = set(), [start]
    while pending:
        if id(value := pending.pop()) in wanted:
            return True
        if id(value) not in seen and not issubclass(type(value), type | ModuleType | CodeType | torch.Tensor):
            seen.add(id(value))
            if isinstance(value, FunctionType):
                pending += [
                    value.__closure__,
                    value.__defaults__,
                    value.__kwdefaults__,
                    vars(value),
                    *_globals_of(value).values(),
                ]
            else:
                pending += gc.get_referents(value)
    return False


class _Copier:
    """Fills ``deepcopy``'s memo. Code is shared, with what it closes over, unless that leads back to the policy."""

    def __init__(self, root: Any, shared: dict[int, Any]) -> None:
        self._seen = {key: value for key, value in shared.items() if value is not root}
        self._memo = dict(self._seen)
        self._code: list[Any] = []
        self._functions: list[tuple[FunctionType, FunctionType]] = []
        self._modules: list[nn.Module] = []
        self._own = set(self._survey(root))
        while self._code:
            self._prepare(self._code.pop())

    def copy(self, policy: Any) -> Any:
        for module in reversed(self._modules):
            object.__setattr__(self._memo[id(module)], "__dict__", copy.deepcopy(vars(module), self._memo))
        copied = copy.deepcopy(policy, self._memo)
        for function, twin in self._functions:
            for cell, own in zip(function.__closure__ or (), twin.__closure__ or (), strict=True):
                if own is not cell:
                    own.cell_contents = self._copied(cell.cell_contents)
            twin.__defaults__ = function.__defaults__ and tuple(map(self._copied, function.__defaults__))
            twin.__kwdefaults__ = function.__kwdefaults__ and {
                k: self._copied(v) for k, v in function.__kwdefaults__.items()
            }
            vars(twin).update({name: self._copied(value) for name, value in vars(function).items()})
            twin.__globals__.update(
                {
                    name: self._copied(value)
                    for name, value in _globals_of(function).items()
                    if leads_to(value, self._own)
                }
            )
        return copied

    def _copied(self, value: Any) -> Any:
        return copy.deepcopy(value, self._memo) if leads_to(value, self._own) else value

    def _survey(self, start: Any) -> list[int]:
        """Note what is shared, and give the ids of what is copied and can change."""
        found, pending = [], [start]
        while pending:
            if type(value := pending.pop()) in SIMPLE or id(value) in self._seen:
                continue
            self._seen[id(value)] = value
            if isinstance(value, _CODE):
                self._code.append(value)
            elif (stand_in := _stand_in(value)) is not None:
                self._memo[id(value)] = stand_in
                found += [] if stand_in is value else [id(value)]
            elif isinstance(value, nn.Module) and not hasattr(type(value), "__deepcopy__"):
                # Past its __getstate__, with which a TensorDictModule would pickle its function and all that it names.
                self._memo[id(value)] = object.__new__(type(value))
                self._modules.append(value)
                found.append(id(value))
                pending.append(vars(value))
            elif kind_of(value) is not Kind.VALUE:
                found += [] if isinstance(value, tuple | frozenset) else [id(value)]
                pending += [] if isinstance(value, torch.Tensor) else gc.get_referents(value)
        return found

    def _prepare(self, code: Any) -> None:
        if not leads_to(code, self._own):
            self._memo[id(code)] = code
        elif isinstance(code, FunctionType):
            named = _globals_of(code)
            own_globals = dict(code.__globals__) if leads_to(list(named.values()), self._own) else code.__globals__
            cells = tuple(self._cell(cell) for cell in code.__closure__ or ())
            twin = self._memo[id(code)] = FunctionType(code.__code__, own_globals, code.__name__, None, cells)
            self._functions.append((code, twin))
            held = [
                *(code.__defaults__ or ()),
                *(code.__kwdefaults__ or {}).values(),
                *vars(code).values(),
                *named.values(),
            ]
            for value in (*held, *(own for cell in code.__closure__ or () for own in gc.get_referents(cell))):
                self._survey(value) if leads_to(value, self._own) else None
        else:
            self._survey(gc.get_referents(code))

    def _cell(self, cell: CellType) -> CellType:
        return self._memo.setdefault(id(cell), CellType()) if leads_to(cell, self._own) else cell


def _held_by(env: Any) -> dict[int, Any]:
    """A policy may read the simulation, as an expert does, or the env's transforms. Networks are always copied."""
    if not isinstance(env, EnvBase) or getattr(batched_base(env), "is_closed", False):
        return {}
    held = [module for module in env.modules() if isinstance(module, Transform)]
    roots = {str(index): own for index, own in enumerate(innermost_here(env))}
    with contextlib.suppress(Exception):  # an env that cannot be looked into can still be evaluated
        held += (value for _, value in walk(roots, enters=lambda own: not isinstance(own, nn.Module)))
    return {
        id(value): value
        for value in held
        if isinstance(value, Transform) or not isinstance(value, (nn.Module, nn.Parameter, *_CODE))
    }


def _is_of_a_simulator(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return type(root_of(value).base).__name__ == "PyCapsule" and not value.flags.owndata
    return isinstance(value, TensorSpec) or is_gym(value, "", "Env") or is_a(value, "dm_env", "Environment")


def _stand_in(value: Any) -> Any:
    """What the copy holds in place of a value, or ``None`` to leave that to ``deepcopy``."""
    if isinstance(value, torch.Tensor):
        return value if is_lazy(value) else None if value.is_leaf else value.detach().clone()
    if isinstance(value, torch.Generator):
        return value.clone_state()
    if isinstance(value, nn.Module):
        # A lazy layer takes its shape once, and the copy of an env would close the original's simulator as it goes.
        own: Any = (
            (*value._parameters.values(), *value._buffers.values())
            if not isinstance(value, torch.jit.ScriptModule)
            else ()
        )
        if any(map(is_lazy, own)) or hasattr(type(value), "__del__"):
            return value
        return copy.deepcopy(value) if isinstance(value, torch.jit.ScriptModule) else None
    if (kind := kind_of(value)) in (Kind.CONSTANT, Kind.ELSEWHERE, Kind.CALLABLE) or is_never_copied(value):
        return value
    if isinstance(value, torch.optim.Optimizer) or _is_of_a_simulator(value):
        return value
    if kind is Kind.OPAQUE:
        with contextlib.suppress(Exception):  # such as a file or a generator
            return copy.deepcopy(value)
        return value
    return None


def _globals_of(function: FunctionType) -> dict[str, Any]:
    if f"{function.__globals__.get('__name__')}.".startswith(_LIBRARIES):
        return {}
    return {name: function.__globals__[name] for name in function.__code__.co_names if name in function.__globals__}


def _layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device
