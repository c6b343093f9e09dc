"""Leaves out the steps that change no bit of a result, of a gradient or of the random streams."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import torch

from torchrl_devicefix.devices.backends import CPU
from torchrl_devicefix.replaying.steps import NO_ANSWER, OUTSIDE, Step, Value, replaced

_RESHAPING = frozenset({"view", "_unsafe_view"})
_MAKING = frozenset({"lift_fresh", "scalar_tensor", "full", "zeros", "ones", "arange", "eye", "linspace"})
_TOTAL = frozenset({"_unsafe_view", "_to_copy", "clone", "cat", "stack", "mm", "bmm", "addmm", "mean", "sum", "max", "min"})
_TOTAL |= _MAKING | {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full", "all", "any"}
_ARITHMETIC: dict[str, Any] = {name: getattr(torch._C.TensorBase, name) for name in ("add", "sub", "mul", "div")}
_ARITHMETIC |= {"__rsub__": _ARITHMETIC["sub"], "mul.Scalar": _ARITHMETIC["mul"], "mul.Tensor": _ARITHMETIC["mul"]}
_DIVIDING = frozenset({"remainder", "fmod", "floor_divide"})


def simplified(steps: list[Step], outputs: set[Value]) -> tuple[list[Step], set[Value]]:
    """Returns the steps that are left, and the values that are the same in every replay."""
    written = {id(value.memory) for step in steps for value in step.written} - {id(OUTSIDE)}
    steps = _without_idle_views(_needed(steps, outputs), outputs, written)
    # A result that the caller gets, or that is written to, must have memory of its own.
    private = written | {id(value.memory) for value in outputs}
    constants: set[Value] = set()
    for step in steps:
        if _is_total(step) and step.grad_mode is None and constants.issuperset(step.reads):
            if all(own.tensor is not None and id(own.memory) not in private for own in step.makes):
                constants.update(step.makes)
    steps = [step for step in steps if not (step.makes and constants.issuperset(step.makes))]
    steps = _needed(_without_repeats(steps, private), outputs)
    for step in steps:
        constants.update(_wrap_number(step))
    return steps, constants


def _is_total(step: Step) -> bool:
    """Whether the step only computes, and no value can make it raise."""
    if step.written or step.draws or step.has_open_shape or step.answer is not NO_ANSWER:
        return False
    for operator in step.operators:
        is_pointwise = torch.Tag.pointwise in operator.tags and operator._opname not in _DIVIDING
        if not (operator.is_view or is_pointwise or operator._opname in _TOTAL) or "mode" in operator._overloadname:
            return False
    return True


def _needed(steps: list[Step], outputs: set[Value]) -> list[Step]:
    live, kept = set(outputs), []
    for step in reversed(steps):
        if not _is_total(step) or live.intersection(step.makes):
            live.update(step.reads)
            kept.append(step)
    return kept[::-1]


def _without_idle_views(steps: list[Step], outputs: set[Value], written: set[int]) -> list[Step]:
    uses: defaultdict[Value, list[int]] = defaultdict(list)
    for place, step in enumerate(steps):
        for value in step.reads if step.grad_mode else ():
            uses[value].append(place)
    same: dict[Value, Value] = {}
    kept = []
    for place, step in enumerate(steps):
        _substitute(step, same)
        if not _is_idle_view(step) or step.results in outputs or id(step.results.memory) in written:
            kept.append(step)
            continue
        base, view = step.reads[0], step.results
        if step.grad_mode:
            # Gradients must reach the base one by one as before, and in the same order, or their sum rounds otherwise.
            if len(uses[view]) != 1 or any(place < other <= uses[view][0] for other in uses[base]):
                kept.append(step)
                continue
            uses[base] += uses[view]
        same[view] = base
    return kept


def _is_idle_view(step: Step) -> bool:
    view = step.results
    if not isinstance(view, Value) or not step.reads or not _is_total(step) or step.grad_mode is False:
        return False
    if view.memory is not step.reads[0].memory or view.layout != step.reads[0].layout:
        return False
    names = {operator._opname for operator in step.operators}
    if step.grad_mode is None:
        # `.data` has a version counter of its own.
        return names <= _RESHAPING | {"expand", "alias", "slice", "detach"} and step.function.__name__ != "__get__"
    # Reshaping a gradient may change the stride of a dimension of size 1, by which BLAS picks a kernel.
    return names <= ({"expand"} if 1 in view.layout[0] else _RESHAPING | {"expand"})


def _without_repeats(steps: list[Step], private: set[int]) -> list[Step]:
    known: dict[Any, Value] = {}
    same: dict[Value, Value] = {}
    kept = []
    for step in steps:
        _substitute(step, same)
        if step.written:
            known.clear()
        is_shareable = isinstance(step.results, Value) and id(step.results.memory) not in private
        if is_shareable and not step.grad_mode and _is_total(step):
            call = step.function, step.grad_mode, repr(replaced((step.args, step.kwargs), Value, lambda own: [id(own)]))
            if known.setdefault(call, step.results) is not step.results:
                same[step.results] = known[call]
                continue
        kept.append(step)
    return kept


def _wrap_number(step: Step) -> list[Value]:
    """torch makes a number a float64 tensor and casts that at each call, which takes longer than the arithmetic."""
    function = _ARITHMETIC.get(step.function.__name__)
    if function is None or step.kwargs or len(step.args) != 2 or not isinstance(step.results, Value):
        return []
    tensor, number = step.args
    if not isinstance(tensor, Value) or type(number) not in (int, float) or abs(number) >= 1 << 24:
        return []
    if tensor.layout[3:] != (torch.float32, CPU):  # other kernels treat a number in ways of their own
        return []
    wrapped = Value(object(), (), torch.tensor(number, dtype=torch.float32, device=CPU))
    step.args = (wrapped, tensor) if step.function.__name__ == "__rsub__" else (tensor, wrapped)
    step.function = function
    return [wrapped]


def _substitute(step: Step, same: dict[Value, Value]) -> None:
    step.args, step.kwargs, step.written = replaced(
        (step.args, step.kwargs, step.written), Value, lambda value: same.get(value, value)
    )
