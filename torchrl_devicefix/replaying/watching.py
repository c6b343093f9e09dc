"""Watches which Python code a call runs while it is recorded."""

from __future__ import annotations

import contextlib
import functools
import gc
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as functional

from torchrl_devicefix.replaying import purity
from torchrl_devicefix.replaying.footprint import Footprint
from torchrl_devicefix.replaying.purity import NotReplayableError
from torchrl_devicefix.replaying.recorder import Recorder
from torchrl_devicefix.swap.catalogue import PACKAGE

_SIMULATOR = f"{PACKAGE}.testing.simulator"
_APPLY = torch.autograd.Function.apply.__func__.__code__  # type: ignore[attr-defined]
# Questions about the machine, whatever code answers them.
_FACTS = frozenset({"is_available", "is_initialized", "is_built", "device_count", "is_current_stream_capturing"})
_FACTS |= {
    "_lazy_init",
    "current_device",
    "is_acceptable",
    "is_storage",
    "is_tensor",
    "_check",
    "are_deterministic_algorithms_enabled",
    "_assert",
    "get_default_device",
}
_NATIVE = frozenset({"builtins", "math", "cmath", "itertools", "collections", "_collections", "_operator"})
_NATIVE |= {"types", "_abc", "_functools", "_weakref", "_thread", "_contextvars", "torch", "tensordict", "optree"}
_NATIVE_EXCEPTED = frozenset({"print", "input", "open", "exec", "eval", "breakpoint", "run_backward"})
_ALSO_NATIVE = frozenset(
    {"sys._getframe", "sys.exc_info", "sys.intern", "sys.getrecursionlimit", "sys.getprofile", "sys.setprofile"}
)


class Watcher:
    """Tells the footprint of each function before it runs, and the recorder of those that a replay repeats whole."""

    def __init__(self, footprint: Footprint, recorder: Recorder) -> None:
        self._footprint, self._recorder = footprint, recorder
        self._seen: set[int] = set()
        self._trusted: set[types.FrameType] = set()
        self._endings: dict[types.FrameType, Callable[[Any], None]] = {}
        self._skipped: types.FrameType | None = None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        was_collecting = gc.isenabled()
        gc.disable()  # finalizers would look like code of the call's
        sys.setprofile(self._notice)
        try:
            yield
        finally:
            sys.setprofile(None)
            if was_collecting:
                gc.enable()

    def _notice(self, frame: types.FrameType, event: str, argument: Any) -> None:
        try:
            if event == "return":
                self._leave(frame, argument)
            elif self._skipped is not None or self._recorder.refusal:
                return
            elif event == "call":
                self._enter(frame)
            elif event == "c_call":
                reason = _objection(*_names_of(argument))
                if reason and not frame.f_globals.get("__name__", "").startswith(_SIMULATOR):
                    raise NotReplayableError(reason)
        except Exception as error:
            self._recorder.refuse(purity.reason_for(error))
            self._recorder.leave()

    def _enter(self, frame: types.FrameType) -> None:
        code, module = frame.f_code, frame.f_globals.get("__name__", "")
        if module.startswith(__package__):
            return
        if (question := purity.questions.get(code)) is not None:
            self._skipped = frame
            self._endings[frame] = self._recorder.ask(question, _arguments(frame))
            return
        if code.co_name in _FACTS and module.partition(".")[0] in ("torch", PACKAGE):
            self._skipped = frame
            return
        if module.startswith(_SIMULATOR) and "synchronize" not in code.co_name and not module.endswith("streams"):
            return  # it stands for torch's native code
        is_users = not purity.is_reviewed(module)
        if is_users:
            is_helper = frame.f_back in self._trusted and not purity.is_library(module)
            if not is_helper and not purity.is_declared(code):
                raise purity.undeclared("runs", module, getattr(code, "co_qualname", code.co_name))
            self._trusted.add(frame)
        with torch._C.DisableTorchFunction():
            if id(code) not in self._seen:
                self._seen.add(id(code))
                self._footprint.add_code(code, frame.f_globals, is_users)
            if code.co_name in ("__init__", "__new__", "apply") and code.co_argcount:
                self._footprint.add_type_of(_arguments(frame)[0])
            if code is _APPLY:
                self._enter_function(frame)
            elif code is functional.l1_loss.__code__ and frame.f_locals["weight"] is not None:
                raise NotReplayableError("gives l1_loss a weight, which torch drops while a call is recorded")

    def _enter_function(self, frame: types.FrameType) -> None:
        """A ``torch.autograd.Function`` is applied again, for the sake of its backward pass."""
        cls, args, kwargs = (frame.f_locals[name] for name in ("cls", "args", "kwargs"))
        tracked = any(isinstance(own, torch.Tensor) and own.requires_grad for own in (*args, *kwargs.values()))
        if not tracked or not torch.is_grad_enabled() or torch._C._are_functorch_transforms_active():
            return
        if cls.__module__ == "torch.nn.modules._functions":
            raise NotReplayableError("runs a module with a backward hook")
        # The native method spares the look at the signature, which has nothing to add once all arguments are there.
        takes_context = cls.setup_context is torch.autograd.function._SingleLevelFunction.setup_context
        is_complete = takes_context or len(args) == getattr(cls.forward, "__code__", _APPLY).co_argcount
        apply = super(torch.autograd.Function, cls).apply if is_complete and not kwargs else cls.apply  # type: ignore[misc]
        self._endings[frame] = self._recorder.begin(apply, args, kwargs)

    def _leave(self, frame: types.FrameType, result: Any) -> None:
        self._trusted.discard(frame)
        if frame is self._skipped:
            self._skipped = None
        if (end := self._endings.pop(frame, None)) is not None:
            end(result)


def _arguments(frame: types.FrameType) -> tuple[Any, ...]:
    values = frame.f_locals
    return tuple(values[name] for name in frame.f_code.co_varnames[: frame.f_code.co_argcount])


def _names_of(native: Any) -> tuple[str, str, str]:
    """The module, the class if it is a method, and the name of a function that is written in C."""
    holder = native.__self__
    if native.__module__ is not None or holder is None:
        return native.__module__ or "torch", "", native.__name__
    kind = holder if isinstance(holder, type) else type(holder)
    definer = next((cls for cls in (*kind.__mro__, *type(kind).__mro__) if _defines(cls, native.__name__)), kind)
    return definer.__module__, definer.__name__, native.__name__


def _defines(cls: type, name: str) -> bool:
    return not isinstance(vars(cls).get(name, _defines), types.FunctionType | classmethod | staticmethod)


@functools.cache
def _objection(module: str, cls: str, name: str) -> str | None:
    """The recorder sees what is done with tensors. This is about everything else."""
    if module in ("_warnings", "warnings"):
        return "gives a warning"
    package = module.partition(".")[0]
    sets_a_mode = package == "torch" and not cls and name.lstrip("_").startswith("set_") and "grad_enabled" not in name
    has_state = (package == "torch" and cls in ("Generator", "Stream", "Event")) or name.startswith("register_")
    is_allowed = package in _NATIVE and name not in _NATIVE_EXCEPTED and not sets_a_mode and not has_state
    return None if is_allowed or f"{module}.{name}" in _ALSO_NATIVE else f"calls {module}.{cls}{'.' * bool(cls)}{name}"
