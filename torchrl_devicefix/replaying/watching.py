"""Watches which Python code a call runs while it is recorded."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import gc
import inspect
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as functional
from torch.backends import ContextProp, PropModule

from torchrl_devicefix.replaying import purity
from torchrl_devicefix.replaying.footprint import Footprint
from torchrl_devicefix.replaying.purity import NotReplayableError
from torchrl_devicefix.replaying.recorder import Recorder
from torchrl_devicefix.swap.catalogue import PACKAGE

_SIMULATOR = f"{PACKAGE}.testing.simulator"
# The second puts back what it sets, and may only keep autocast off.
_SETTING_MODES = (_SIMULATOR, torch.autocast.__module__)
# A replay makes each torch call of a loop too, so it would never win back the recording of a long one.
MOST_CALLS_OF_A_FUNCTION = 1000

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
# All that is read from the modules of torch.backends goes through these.
_FLAG_READERS = (ContextProp.__get__.__code__, PropModule.__getattr__.__code__)
_NATIVE = frozenset({"builtins", "math", "cmath", "itertools", "collections", "_collections", "_operator"})
_NATIVE |= {"types", "_abc", "_functools", "_weakref", "_thread", "_contextvars", "torch", "tensordict", "optree"}
_NATIVE_EXCEPTED = frozenset({"print", "input", "open", "exec", "eval", "globals", "breakpoint", "run_backward"})
_ALSO_NATIVE = frozenset(
    {"sys._getframe", "sys.exc_info", "sys.intern", "sys.getrecursionlimit", "sys.getprofile", "sys.setprofile"}
)


@dataclasses.dataclass
class _Application:
    apply: Any
    forward: types.CodeType | None
    end: Callable[[Any], None] | None = None
    result: Any = None


class Watcher:
    """Tells the footprint of each function before it runs, and the recorder of those that a replay repeats whole."""

    def __init__(self, footprint: Footprint, recorder: Recorder) -> None:
        self._footprint, self._recorder = footprint, recorder
        self._seen: set[int] = set()
        self._trusted: set[types.FrameType] = set()
        self._endings: dict[types.FrameType, Callable[[Any], None]] = {}
        self._applying: list[_Application] = []
        self._skipped: types.FrameType | None = None
        self._torch_calls: collections.Counter[types.FrameType | None] = collections.Counter()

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
            elif self._skipped is not None:
                return
            elif event == "call":
                self._enter(frame)
            elif argument.__name__ == "apply" and isinstance(argument.__self__, torch.autograd.function.FunctionMeta):
                self._note_function(event, argument)
            elif event == "c_call":
                reason = _objection(*_names_of(argument))
                if reason and not frame.f_globals.get("__name__", "").startswith(_SETTING_MODES):
                    raise NotReplayableError(reason)
        except Exception as error:
            self._recorder.refuse(purity.reason_for(error))
            # Within a torch call the recorder cannot leave, so the watch for code that would notice it goes on.
            if self._recorder.leave():
                sys.setprofile(None)

    def _enter(self, frame: types.FrameType) -> None:
        code, module = frame.f_code, frame.f_globals.get("__name__", "")
        if module.startswith(__package__):
            if code.co_name == "__torch_function__":
                self._count_torch_call(frame.f_back)
            return
        if (question := purity.questions.get(code)) is not None:
            self._skipped = frame
            self._endings[frame] = self._recorder.ask(question, _arguments(frame))
            return
        if code.co_name in _FACTS and module.partition(".")[0] in ("torch", PACKAGE):
            self._skipped = frame
            return
        if code in _FLAG_READERS:
            self._skipped = frame
            self._add_flag(*_arguments(frame)[:2])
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
            if code.co_name in ("__init__", "__new__") and code.co_argcount:
                self._footprint.add_type_of(_arguments(frame)[0])
            if code is functional.l1_loss.__code__ and frame.f_locals["weight"] is not None:
                raise NotReplayableError("gives l1_loss a weight, which torch drops while a call is recorded")
            if module == torch.autocast.__module__ and _asks_for_autocast(frame):
                raise NotReplayableError("switches autocast on")
            if self._applying and self._applying[-1].forward is code:
                self._enter_forward(frame, self._applying[-1])

    def _add_flag(self, holder: Any, target: Any) -> None:
        if isinstance(holder, ContextProp):
            self._footprint.add_type_of(target)
            self._footprint.add_flag(holder, holder.getter)
        else:
            self._footprint.add_flag((holder, target), functools.partial(getattr, holder, target, None))

    def _count_torch_call(self, caller: Any) -> None:
        self._torch_calls[caller] += 1
        if self._torch_calls[caller] > MOST_CALLS_OF_A_FUNCTION:
            raise NotReplayableError(f"has a long loop in {caller.f_code.co_name}, which a replay would not shorten")

    def _note_function(self, event: str, apply: Any) -> None:
        """A ``torch.autograd.Function`` is applied again, for the sake of its backward pass."""
        cls = apply.__self__
        if event == "c_call":
            if cls.__module__ == "torch.nn.modules._functions":
                raise NotReplayableError("runs a module with a backward hook")
            self._footprint.add_type_of(cls)
            is_followed = torch.is_grad_enabled() and not torch._C._are_functorch_transforms_active()
            self._applying.append(_Application(apply, cls.forward.__code__ if is_followed else None))
        elif event == "c_exception":
            raise NotReplayableError(f"meets an error in {cls.__name__}")
        elif (done := self._applying.pop()).end is not None:
            done.end(done.result)

    def _enter_forward(self, frame: types.FrameType, application: _Application) -> None:
        """Only here can the arguments be seen."""
        application.forward, args = None, _arguments(frame)
        if args and isinstance(args[0], torch.autograd.function.FunctionCtx):
            args = args[1:]
        if any(isinstance(own, torch.Tensor) and own.requires_grad for own in args):
            application.end = self._recorder.begin(application.apply, args, {}, is_followed=True)
            self._endings[frame] = functools.partial(setattr, application, "result")

    def _leave(self, frame: types.FrameType, result: Any) -> None:
        self._trusted.discard(frame)
        self._torch_calls.pop(frame, None)
        if frame is self._skipped:
            self._skipped = None
        if (end := self._endings.pop(frame, None)) is not None:
            end(result)


def _arguments(frame: types.FrameType) -> tuple[Any, ...]:
    """The positional ones."""
    code, values = frame.f_code, frame.f_locals
    further = (
        values[code.co_varnames[code.co_argcount + code.co_kwonlyargcount]]
        if code.co_flags & inspect.CO_VARARGS
        else ()
    )
    return *(values[name] for name in code.co_varnames[: code.co_argcount]), *further


def _asks_for_autocast(frame: types.FrameType) -> bool:
    """As the context is made, where torch may warn and leave it off, or as one that was made earlier is entered."""
    return bool(frame.f_locals.get("enabled") or getattr(frame.f_locals.get("self"), "_enabled", False))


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
