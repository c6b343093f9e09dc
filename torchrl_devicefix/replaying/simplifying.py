"""Leaves out the steps that change no bit of a result, of a gradient or of the random streams."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch

from torchrl_devicefix.devices.backends import CPU
from torchrl_devicefix.replaying.steps import NO_ANSWER, OUTSIDE, Step, Value, layout_of, replaced

_RESHAPING = frozenset({"view", "_unsafe_view"})
_TOTAL = frozenset(
    """_unsafe_view _to_copy clone cat stack mm bmm addmm mean sum max min all any lift_fresh scalar_tensor full zeros
    ones arange eye linspace zeros_like ones_like full_like new_zeros new_ones new_full""".split()  # noqa: SIM905
)
_DIVIDING = frozenset({"remainder", "fmod", "floor_divide"})
_ARITHMETIC: dict[str, Any] = {name: getattr(torch._C.TensorBase, name) for name in ("add", "sub", "mul", "div")}
_ARITHMETIC |= {"__rsub__": _ARITHMETIC["sub"], "rsub": _ARITHMETIC["sub"]}


def simplified(steps: list[Step], outputs: set[Value], also_private: Iterable[Value] = ()) -> list[Step]:
    """The given steps stay as they are. A value that no step makes any more is the same in every replay."""
    written = {id(value.memory) for step in steps for value in step.written} - {id(OUTSIDE)}
    steps = _without_idle_views(needed(steps, outputs), outputs, written)
    # A result that the caller gets, or that is written to, must have memory of its own.
    private = written | {id(value.memory) for value in (*outputs, *also_private)}
    steps = needed(_without_repeats(_without_constants(steps, private), private, written), outputs)
    return list(map(_with_wrapped_number, steps))


def needed(steps: list[Step], outputs: set[Value]) -> list[Step]:
    live, kept = set(outputs), []
    for step in reversed(steps):
        if not _is_total(step) or live.intersection(step.makes):
            live.update(step.reads)
            kept.append(step)
    return kept[::-1]


def operator_name(step: Step) -> str:
    """Of torch's function or method, or of the operator without its overload."""
    return step.function.__name__.partition(".")[0]


def is_view(step: Step) -> bool:
    """``.data`` is none, since it has a version counter of its own."""
    if not step.reads or not step.makes or not _is_total(step) or step.function.__name__ == "__get__":
        return False
    if step.autograd_function or not all(value.is_alias for value in step.makes):
        return False
    return all(own.is_view or own._opname == "_unsafe_view" for own in step.operators)


def _is_total(step: Step) -> bool:
    """Whether the step only computes, and no value can make it raise."""
    if step.written or step.draws or step.has_open_shape or step.answer is not NO_ANSWER:
        return False
    for operator in step.operators:
        is_pointwise = torch.Tag.pointwise in operator.tags and operator._opname not in _DIVIDING
        if not (operator.is_view or is_pointwise or operator._opname in _TOTAL) or "mode" in operator._overloadname:
            return False
    return True


def _without_idle_views(steps: list[Step], outputs: set[Value], written: set[int]) -> list[Step]:
    uses: defaultdict[Value, list[int]] = defaultdict(list)
    for place, step in enumerate(steps):
        for value in step.reads if step.grad_mode else ():
            uses[value].append(place)
    same: dict[Value, Value] = {}
    bases: dict[Value, list[Value]] = {}  # of the views that autograd does not follow
    kept = []
    for place, step in enumerate(substituted(own, same) for own in steps):
        view, base = step.results, None
        if isinstance(view, Value) and is_view(step) and id(view.memory) not in written:
            if step.grad_mode is None:
                bases[view] = [step.reads[0], *bases.get(step.reads[0], ())]
                base = next((own for own in reversed(bases[view]) if own.layout == view.layout), None)
            elif step.grad_mode and _passes_gradients_on(step):
                # They must reach the base one by one as before and in the same order, or their sum rounds otherwise.
                is_next = len(uses[view]) == 1 and not any(place < own <= uses[view][0] for own in uses[step.reads[0]])
                base = step.reads[0] if is_next else None
                uses[step.reads[0]] += uses[view] * is_next
        if base is None or view in outputs or view.layout.dtype.is_complex:
            kept.append(step)
        else:
            same[view] = base
    return kept


def _passes_gradients_on(step: Step) -> bool:
    """Reshaping a gradient may change the stride of a dimension of size 1, by which BLAS picks a kernel."""
    idle = {"expand"} if 1 in step.results.layout.shape else {"expand", *_RESHAPING}
    return step.results.layout == step.reads[0].layout and all(own._opname in idle for own in step.operators)


def _without_constants(steps: list[Step], private: set[int]) -> list[Step]:
    constants: set[Value] = set()
    kept = []
    for step in steps:
        is_at_hand = step.makes and all(own.tensor is not None and id(own.memory) not in private for own in step.makes)
        if is_at_hand and _is_total(step) and constants.issuperset(step.reads):
            constants.update(step.makes)
        else:
            kept.append(step)
    return kept


def _without_repeats(steps: list[Step], private: set[int], written: set[int]) -> list[Step]:
    known: dict[Any, Value] = {}
    read: set[int] = set()
    same: dict[Value, Value] = {}
    kept = []
    for step in (substituted(own, same) for own in steps):
        if any(value.memory is OUTSIDE or id(value.memory) in read for value in step.written):
            known.clear()
        is_shareable = isinstance(step.results, Value) and id(step.results.memory) not in private
        if is_shareable and not step.grad_mode and _is_total(step):
            call = step.function, step.grad_mode, repr(replaced((step.args, step.kwargs), Value, lambda own: {id(own)}))
            read.update(written.intersection(id(value.memory) for value in step.reads))
            if known.setdefault(call, step.results) is not step.results:
                same[step.results] = known[call]
                continue
        kept.append(step)
    return kept


def _with_wrapped_number(step: Step) -> Step:
    """torch makes a number a float64 tensor and casts that at each call, which takes longer than the arithmetic."""
    name = operator_name(step)
    if name not in _ARITHMETIC or step.kwargs or len(step.args) != 2 or not isinstance(step.results, Value):
        return step
    tensor, number = step.args
    if not isinstance(tensor, Value) or type(number) not in (int, float) or not abs(number) < 1 << 24:
        return step
    if (tensor.layout.dtype, tensor.layout.device) != (torch.float32, CPU):  # other kernels have ways of their own
        return step
    constant = torch.tensor(number, dtype=torch.float32, device=CPU)
    wrapped = Value(object(), layout_of(constant), constant)
    args = (wrapped, tensor) if "rsub" in name else (tensor, wrapped)
    return dataclasses.replace(step, function=_ARITHMETIC[name], args=args)


def substituted(step: Step, same: dict[Value, Value]) -> Step:
    parts = replaced((step.args, step.kwargs, step.written), Value, lambda value: same.get(value, value))
    return dataclasses.replace(step, args=parts[0], kwargs=parts[1], written=parts[2])
