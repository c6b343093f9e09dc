"""Turns the torch calls of a running call into steps.

A step is the call as the code made it, so that a replay takes the same way through torch. The operators under it say
what it writes, draws and reads. A call under ``vmap`` cannot be repeated, so there the operators are the steps.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import is_functorch_wrapped_tensor
from torch.overrides import TorchFunctionMode, _get_current_function_mode
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode

from torchrl_devicefix.replaying.purity import reason_for
from torchrl_devicefix.replaying.steps import (
    NO_ANSWER,
    OUTSIDE,
    Step,
    Value,
    found_in,
    layout_of,
    replaced,
    share_memory,
)

MOST_STEPS = 20_000
_LARGEST_CONSTANT = 1024
_LARGEST_BACKUP = 1 << 20
# What the guards on the tensors from outside settle for every tensor of the call.
_SETTLED = frozenset(
    {"shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "__len__", "stride", "is_contiguous", "names"}
    | {"dtype", "is_floating_point", "is_complex", "is_signed", "element_size", "itemsize", "nbytes", "result_type"}
    | {"device", "get_device", "is_cpu", "is_cuda", "is_meta", "is_mps", "is_xpu", "layout", "is_sparse", "is_nested"}
    | {"requires_grad", "is_quantized", "is_inference", "type", "__hash__", "_set_grad_enabled", "is_same_size"}
    | {"promote_types", "_has_compatible_shallow_copy_type", "has_names", "_parse_to"}
)
_READING = frozenset(
    {"item", "tolist", "equal", "allclose", "is_nonzero", "__bool__", "__int__", "__float__", "__index__"}
    | {"__contains__"}
)


class Recorder:
    """It never changes what the call does. Once ``refusal`` is set, it only gets out of the way."""

    def __init__(self, outside: list[Tensor], hears_calls: bool = True) -> None:
        self._hears_calls = hears_calls  # a backward pass has only operators
        self.steps: list[Step] = []
        self.refusal: str | None = None
        self.is_deaf = False
        # By the address of the tensor, which a weak reference keeps from being reused while its memory is freed.
        self._values: dict[int, tuple[Value, Any]] = {}
        self._trainable = {tensor._cdata for tensor in outside if tensor.requires_grad}
        self._applied: set[Value] = set()  # the results of autograd functions
        self._calls, self._operators = _Calls(self), _Operators(self)
        self._entered: list[Any] = []
        self._depth = 0  # of calls that will be repeated whole
        self._modes_below = torch._C._len_torch_function_stack()

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        self._entered = [mode.__enter__() for mode in (self._operators, self._calls)[: 1 + self._hears_calls]]
        try:
            yield
        finally:
            self._exit()

    def refuse(self, reason: str) -> None:
        self.refusal = self.refusal or reason

    def leave(self) -> bool:
        """Let the rest of the call run unwatched, if our modes are on top. Returns whether they are gone."""
        if _get_current_function_mode() is self._calls and _get_current_dispatch_mode() is self._operators:
            self._exit()
        return not self._entered

    def _exit(self) -> None:
        while self._entered:
            self._entered.pop().__exit__(None, None, None)

    @contextlib.contextmanager
    def noting(self) -> Iterator[None]:
        """Neither the watcher nor a mode sees the recorder's own work, and the call is spared its errors."""
        with _unseen():
            try:
                yield
            except Exception as error:
                self.refuse(reason_for(error))

    def value_of(self, tensor: Tensor) -> Value:
        if (known := self._values.get(tensor._cdata)) is None:
            return self._name(tensor, Value(OUTSIDE, layout_of(tensor), tensor))
        return known[0]

    def used(self, tensor: Tensor) -> Value:
        """By now autograd has given the tensor its history."""
        value = self.value_of(tensor)
        value.requires_grad |= tensor.requires_grad
        if tensor.requires_grad and value.tensor is not tensor and value not in self._applied and not self._depth:
            is_unseen = not tensor._is_view() or torch._C._autograd._get_creation_meta(tensor).name != "NO_GRAD_MODE"
            if is_unseen and isinstance(tensor.grad_fn, torch.autograd.function.BackwardCFunction):
                self.refuse("applies an autograd function in a way that cannot be followed")
        return value

    def begin(
        self, function: Callable[..., Any], args: Any, kwargs: Any, is_followed: bool = False
    ) -> Callable[[Any], None]:
        """Start a call that is repeated whole. Returns the function that ends it, given its result.

        ``is_followed``: autograd follows the call, although gradients are off by now.
        """
        with _unseen():
            step, start = self._step(function, args, kwargs), len(self.steps)
        step.grad_mode = is_followed or step.grad_mode
        given = list(found_in((args, kwargs), Tensor))
        self._depth += 1

        def end(result: Any) -> None:
            self._depth -= 1
            if self.refusal is None:
                with self.noting():
                    self._merge(step, start, given, result)
                    self._applied.update(step.makes * is_followed)

        return end

    def ask(self, function: Callable[..., Any], args: Any) -> Callable[[Any], None]:
        """Like ``begin``, for a function whose result is an answer."""
        with _unseen():
            step = self._step(function, args, {})
        self.is_deaf = True

        def end(result: Any) -> None:
            self.is_deaf, step.answer = False, result
            self.steps.append(step)

        return end

    def note_call(self, function: Any, args: Any, kwargs: Any) -> Any:
        name = _name_of(function)
        if torch._C._len_torch_function_stack() != self._modes_below:
            self.refuse("sets a default device")
        if name in ("requires_grad_", "requires_grad="):
            before, result = args[0].requires_grad, function(*args, **kwargs)
            if args[0].requires_grad != before and args[0]._cdata not in self._trainable:
                self.refuse("makes a tensor require a gradient, or the reverse")
            return result
        is_mapped = any(map(is_functorch_wrapped_tensor, found_in((args, kwargs), Tensor)))
        end = None if is_mapped else self.begin(function, args, kwargs)
        start = len(self.steps)
        try:
            result = function(*args, **kwargs)
        except BaseException:
            self.refuse(f"meets an error in {name}")
            raise
        results = list(found_in(result, Tensor))
        if end is not None and not any(map(is_functorch_wrapped_tensor, results)):
            end(result)
        else:
            self._depth -= end is not None
            if name == "data" or not (results or name in _SETTLED or len(self.steps) > start):
                self.refuse(f"uses Tensor.{name} under vmap")
        return result

    def note_operator(self, operator: Any, args: Any, kwargs: Any, result: Any) -> None:
        if operator.namespace == "profiler":
            return
        if operator.namespace != "aten":
            return self.refuse(f"calls the operator {operator}")
        if len(self.steps) > MOST_STEPS:
            return self.refuse(f"makes more than {MOST_STEPS:,} calls of torch's")
        step = self._step(operator, args, kwargs)
        given = list(found_in((args, kwargs), Tensor))
        step.operators, tags = [operator], operator.tags
        names = [argument.name for argument in operator._schema.arguments]
        passed = dict(zip(names, args, strict=False)) | kwargs
        for tensor in found_in([passed.get(name) for name in _written_arguments(operator)], Tensor):
            step.written.append(value := self.value_of(tensor))
            if value.memory is OUTSIDE and self._depth == 0:
                self._check_write(step, tensor)
        if torch.Tag.nondeterministic_seeded in tags:
            step.draws = [passed.get("generator") or next(found_in(result, Tensor)).device]
        step.has_open_shape = torch.Tag.dynamic_output_shape in tags
        if type(result) in (bool, int, float, complex):
            step.answer = result
        step.results = self._results(result, given, step)
        self.steps.append(step)

    def _step(self, function: Any, args: Any, kwargs: Any) -> Step:
        tracked = any(tensor.requires_grad for tensor in found_in((args, kwargs), Tensor))
        args, kwargs = replaced((args, kwargs), Tensor, self._argument)
        return Step(function, args, kwargs, grad_mode=torch.is_grad_enabled() if tracked else None)

    def _argument(self, tensor: Tensor) -> Value:
        value = self.used(tensor) if self._hears_calls else self.value_of(tensor)
        if value.tensor is tensor and tensor._cdata in self._trainable and not tensor.requires_grad:
            # The call has frozen it for a while. A replay leaves the flag alone, which other threads may read.
            frozen = Value(OUTSIDE, value.layout, is_alias=True)
            detach = torch.ops.aten.detach.default
            self.steps.append(Step(Tensor.detach, (value,), {}, frozen, [detach], grad_mode=torch.is_grad_enabled()))
            value.requires_grad = True
            return frozen
        return value

    def _merge(self, step: Step, start: int, given: list[Tensor], result: Any) -> None:
        inner, name = self.steps[start:], _name_of(step.function)
        del self.steps[start:]
        step.inner = inner
        step.operators = [operator for own in inner for operator in own.operators]
        step.draws = [source for own in inner for source in own.draws]
        step.has_open_shape = any(own.has_open_shape or own.answer is not NO_ANSWER for own in inner)
        # tensor_split, for one, reads its indices with no operator.
        unread = set(step.reads).difference(*(own.reads for own in inner))
        step.has_open_shape |= bool(inner) and any(own.layout.dtype is torch.int64 for own in unread)
        made = {value for own in inner for value in own.makes}
        written = {id(value.memory) for own in inner for value in own.written}
        for tensor, value in zip(given, step.reads, strict=True):
            if id(value.memory) in written and self._is_written(tensor, value, inner):
                step.written.append(value)
                if value.memory is OUTSIDE:
                    self._check_write(step, tensor)
        results = list(found_in(result, Tensor))
        if results:
            if not inner and any(all(own is not other for other in given) for own in results):
                self.refuse(f"uses Tensor.{name}")
            step.results = self._results(result, given, step, made)
        elif name in _READING:
            step.answer = result
        elif name in _SETTLED and not inner:
            return
        elif result is not None or not inner or name.endswith("="):
            self.refuse(f"uses torch's {name}")
        if name.endswith("_") and not name.endswith("__") and not step.written:
            self.refuse(f"uses torch's {name}")
        if not step.makes and not step.operators and step.answer is NO_ANSWER:
            return  # such as a cast to the dtype that the tensor has
        self.steps.append(step)

    def _is_written(self, tensor: Tensor, value: Value, inner: list[Step]) -> bool:
        """Whether the argument is the target of an inner step, or the base of a view that is."""
        aliases = {value, self.value_of(tensor)}
        for own in inner:
            if aliases.intersection(own.written):
                return True
            if own.makes and aliases.intersection(own.reads[:1]):
                aliases.update(made for made in own.makes if made.memory is value.memory)
        return False

    def _check_write(self, step: Step, tensor: Tensor) -> None:
        """A replay that has to hand over puts the old values back, and cannot undo more than that."""
        if any(torch.Tag.inplace_view in operator.tags for operator in step.operators):
            self.refuse("changes the shape of a tensor in place")
        elif tensor.requires_grad and torch.is_grad_enabled():
            self.refuse("changes a tensor in place that requires a gradient")
        elif tensor.numel() > _LARGEST_BACKUP:
            self.refuse(f"changes a tensor of more than {_LARGEST_BACKUP:,} elements in place")

    def _results(self, result: Any, given: list[Tensor], step: Step, made: Any = ()) -> Any:
        if isinstance(result, tuple | list):
            return [self._results(part, given, step, made) for part in result]
        if not isinstance(result, Tensor) or any(result is own for own in given):
            return None
        if type(result) is not Tensor or result.layout != torch.strided or result.is_nested:
            return self.refuse("makes a tensor that is not plain and dense")
        bases = (self.value_of(own).memory for own in given if share_memory(result, own))
        shared = next(bases, None)
        value = self.value_of(result)
        # What torch.tensor makes comes from nowhere, and looks like a tensor from outside.
        if value not in made or (value.memory is OUTSIDE and shared is None):
            value = Value(shared or object(), layout_of(result), is_alias=shared is not None)
        value.requires_grad = result.requires_grad
        if result.numel() <= _LARGEST_CONSTANT and all(map(_may_be_constant, step.reads)) and not value.requires_grad:
            value.tensor = result
        return self._name(result, value)

    def _name(self, tensor: Tensor, value: Value) -> Value:
        self._values[tensor._cdata] = value, torch._C._WeakTensorRef(tensor)  # type: ignore[attr-defined]
        return value


class _Calls(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._recorder.refusal or self._recorder.is_deaf:
            return func(*args, **(kwargs or {}))
        if not all(issubclass(kind, Tensor) for kind in types):
            return NotImplemented  # a tensordict then takes the call apart, and its parts come here
        return self._recorder.note_call(func, args, kwargs or {})


class _Operators(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with _unseen():
            result = func(*args, **(kwargs or {}))
        if not self._recorder.refusal and not self._recorder.is_deaf:
            with self._recorder.noting():
                self._recorder.note_operator(func, args, kwargs or {}, result)
        return result


@contextlib.contextmanager
def _unseen() -> Iterator[None]:
    watcher = sys.getprofile()
    sys.setprofile(None)
    try:
        with torch._C.DisableTorchFunction():
            yield
    finally:
        sys.setprofile(watcher)


def _may_be_constant(value: Value) -> bool:
    return value.tensor is not None and value.memory is not OUTSIDE


@functools.cache
def _written_arguments(operator: Any) -> list[str]:
    """Unlike the schema, this knows that batch normalisation writes its statistics."""
    facts = torch._C._SchemaInfo(operator._schema)  # type: ignore[attr-defined]
    return [argument.name for argument in operator._schema.arguments if facts.is_mutable(argument.name)]


def _name_of(function: Any) -> str:
    """That of the attribute for a getter, and with "=" for a setter."""
    name = getattr(function, "__name__", "")
    if name in ("__get__", "__set__"):
        holder = function.__self__
        in_tensor = (key for key, value in vars(Tensor).items() if value is holder)
        return (getattr(holder, "__name__", None) or next(in_tensor, "")) + "=" * (name == "__set__")
    return name
