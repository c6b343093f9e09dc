"""A stand-in for a policy that training is using, with modes, weights and generators of its own.

It is no deep copy. A policy may hold locks, loggers or tensors with a graph, and its functions must call the twin.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import sys
import threading
import traceback
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import nn
from torch.nn.parameter import is_lazy

from torchrl_devicefix.evaluation.rollouts import module_behind

_REGISTRIES = ("_parameters", "_buffers", "_modules")


class Twin:
    """``policy`` shares with ``original`` everything that does not lead to one of its modules or tensors."""

    def __init__(self, original: Any) -> None:
        self.original = original
        # By id, the original and its copy. The first two outlast a `follow`, so that compiled code keeps its tensors.
        self._modules: dict[int, tuple[nn.Module, Any]] = {}
        self._tensors: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._others: dict[int, tuple[Any, Any]] = {}
        self._attributes: dict[int, dict[str, Any]] = {}
        self.follow()

    def is_separate(self) -> bool:
        """False if it would still run the original, through a global variable, TorchScript or an unknown object."""
        modules = [module for module, _ in self._modules.values()]
        if any(isinstance(module, torch.jit.ScriptModule) for module in modules):
            return False
        return not leads_to(self.policy, [*modules, *(tensor for tensor, _ in self._tensors.values())])

    def follow(self, with_values: bool = True) -> None:
        """Take over what has changed in the original."""
        root: Any = module_behind(self.original)
        modules = [module for module in root.modules() if not _must_be_shared(module)]
        self._modules = {id(module): self._modules.get(id(module)) or (module, _blank(module)) for module in modules}
        with torch.inference_mode(False), torch.no_grad():
            tensors = [tensor for module in modules for tensor in _own_tensors(module)]
            self._tensors = {id(tensor): (tensor, self._tensor(tensor, with_values)) for tensor in tensors}
            before, self._attributes = self._attributes, {id(module): dict(vars(module)) for module in modules}
            for key, (_, twin) in self._modules.items():
                known = before.get(key, {})
                for name, value in self._attributes[key].items():
                    if name in _REGISTRIES and isinstance(value, dict):
                        vars(twin)[name] = {label: self._copy(part) for label, part in value.items()}
                    elif name not in known or known[name] is not value:
                        vars(twin)[name] = self._copy(value)
            self.policy = self._copy(self.original)
        self._others.clear()

    def _tensor(self, tensor: torch.Tensor, with_values: bool) -> torch.Tensor:
        _, copy = self._tensors.get(id(tensor), (None, None))
        if copy is not None and (copy.shape, copy.dtype, copy.device) == (tensor.shape, tensor.dtype, tensor.device):
            return copy.copy_(tensor) if with_values else copy
        copy = tensor.detach().clone()
        return nn.Parameter(copy, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else copy

    def _copy(self, value: Any) -> Any:
        for copies in (self._modules, self._tensors, self._others):
            if id(value) in copies:
                return copies[id(value)][1]
        self._others[id(value)] = (value, value)  # for a cycle
        self._others[id(value)] = (value, copy := self._rebuilt(value))
        return copy

    def _rebuilt(self, value: Any) -> Any:
        match value:
            case torch.Generator():
                return value.clone_state()
            case list() | tuple() if type(value) in (list, tuple) and (parts := self._changed(*value)):
                return type(value)(parts)
            case dict() if parts := self._changed(*value.values()):
                copy = value.copy()
                copy.update(zip(value, parts, strict=True))
                return copy
            case MethodType() if parts := self._changed(value.__func__, value.__self__):
                return MethodType(*parts)
            case functools.partial() if parts := self._changed(value.func, value.args, value.keywords):
                return functools.partial(parts[0], *parts[1], **parts[2])
            case CellType():
                with contextlib.suppress(ValueError):  # an empty one
                    return CellType(*parts) if (parts := self._changed(value.cell_contents)) else value
            case FunctionType() if parts := self._changed(value.__closure__, value.__defaults__, vars(value)):
                function = FunctionType(value.__code__, value.__globals__, value.__name__, parts[1], parts[0])
                function.__kwdefaults__, function.__dict__ = value.__kwdefaults__, dict(parts[2])
                return function
            case TensorDictBase() if parts := self._changed(vars(value)):
                copy = _blank(value)
                vars(copy).update(parts[0], _cache=None)
                return copy
            # One that is not registered, such as the deterministic part that a ProbabilisticActor caches.
            case nn.Module() if not _must_be_shared(value) and (parts := self._changed(vars(value))):
                copy = _blank(value)
                vars(copy).update(parts[0])
                return copy
        return value

    def _changed(self, *values: Any) -> list[Any] | None:
        copies = [self._copy(value) for value in values]
        return copies if any(copy is not value for copy, value in zip(copies, values, strict=True)) else None


def apart_from_other_threads(policy: Any) -> Any:
    """A twin if another thread may be running the policy, and would see its mode change. Else the policy."""
    if not isinstance(module_behind(policy), nn.Module) or not _another_thread_uses_torch():
        return policy
    twin = Twin(policy)
    return twin.policy if twin.is_separate() else policy


def leads_to(start: object, targets: list[Any]) -> bool:
    """Whether one of the targets can be reached through attributes, closures or the globals that a function names."""
    wanted, seen, pending = set(map(id, targets)), set(), [start]
    while pending:
        if id(value := pending.pop()) in wanted:
            return True
        if id(value) in seen or isinstance(value, type | ModuleType | CodeType | torch.Tensor):
            continue
        seen.add(id(value))
        if isinstance(value, FunctionType):
            pending += [value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)]
            if not f"{value.__globals__.get('__name__')}.".startswith(("torch.", "torchrl.", "tensordict.")):
                pending += map(value.__globals__.get, value.__code__.co_names)
        else:
            pending += gc.get_referents(value)
    return False


def _must_be_shared(module: nn.Module) -> bool:
    """A lazy layer takes its shape once, and the copy of an env would close the original's simulator as it goes."""
    return any(map(is_lazy, _own_tensors(module))) or hasattr(type(module), "__del__")


def _blank(like: Any) -> Any:
    return object.__new__(type(like))


def _own_tensors(module: nn.Module) -> list[torch.Tensor]:
    return [tensor for tensor in (*module._parameters.values(), *module._buffers.values()) if tensor is not None]


def _another_thread_uses_torch() -> bool:
    return any(
        not frame.f_globals.keys().isdisjoint(("torch", "nn")) or frame.f_globals.get("__name__") == "__main__"
        for ident, top in sys._current_frames().items()
        if ident != threading.get_ident()
        for frame, _ in traceback.walk_stack(top)
    )
