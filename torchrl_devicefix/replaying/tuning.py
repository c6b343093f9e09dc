"""Shortcuts that keep every bit, for steps that run below autograd."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from typing import Any

import torch

from torchrl_devicefix.replaying.simplifying import is_view, needed, operator_name, simplified, substituted
from torchrl_devicefix.replaying.steps import OUTSIDE, Step, Value

_COMMUTING = frozenset({"add", "mul"})
_IN_PLACE: dict[str, Any] = {
    name: getattr(torch._C.TensorBase, f"{name}_") for name in (*_COMMUTING, "sub", "div", "neg", "relu")
}
_INTO_GRADIENT = {name: getattr(torch.ops.aten, name).grad_input for name in ("threshold_backward", "tanh_backward")}


def tuned(steps: list[Step], fixed: set[Value], handed_on: Any, private: set[Value]) -> tuple[list[Step], Any]:
    """Returns the steps, and ``handed_on`` with the values that then stand for its own.

    Args:
        steps: None of them is followed by autograd.
        fixed: Results that must be made as they were.
        handed_on: A nest of further results.
        private: Those of them whose memory nothing else may share.
    """
    last = Step(print, (handed_on,), {}, has_open_shape=True)  # it stands for whoever takes them
    leaving = {id(value.memory) for value in (*fixed, *last.reads)}
    steps = simplified(_without_copies([*steps, last], leaving), fixed, private)
    *steps, last = _in_place(needed(_with_direct_views(steps), fixed), fixed)
    return steps, last.args[0]


def _without_copies(steps: list[Step], leaving: set[int]) -> list[Step]:
    """vmap multiplies each bias by 1, and the derivative of a square has a first power."""
    written = {id(value.memory) for step in steps for value in step.written}
    same: dict[Value, Value] = {}
    kept = []
    for step in (substituted(own, same) for own in steps):
        is_copy = operator_name(step) in ("mul", "div", "pow") and not step.kwargs and step.args[1:] == (1,)
        is_copy = is_copy and isinstance(step.args[0], Value) and step.args[0].layout == step.results.layout
        if is_copy and id(step.results.memory) not in leaving | written and id(step.args[0].memory) not in written:
            same[step.results] = step.args[0]
        else:
            kept.append(step)
    return kept


def _with_direct_views(steps: list[Step]) -> list[Step]:
    """A view of a view is taken from the first tensor."""
    written = {id(value.memory) for step in steps for value in step.written}
    firsts: dict[Value, Value] = {}
    direct = []
    for step in steps:
        view = step.results
        is_plain = isinstance(view, Value) and is_view(step) and step.grad_mode is None
        if is_plain and id(view.memory) not in written - {id(OUTSIDE)} and not view.layout.dtype.is_complex:
            first = firsts[view] = firsts.get(step.reads[0], step.reads[0])
            if first is not step.reads[0] and (first.layout.offset, first.layout.dtype) == view.layout[2:4]:
                step = dataclasses.replace(step, function=torch.as_strided, args=(first, *view.layout[:2]), kwargs={})
        direct.append(step)
    return direct


def _in_place(steps: list[Step], fixed: set[Value]) -> list[Step]:
    """A result takes the memory of an operand that nothing reads afterwards."""
    # Steps have been merged by now, so it is worked out anew whose memory each value uses.
    owners: defaultdict[Value, set[Value]] = defaultdict(set)
    last_read: dict[Value, Step | None] = {}
    for step in steps:
        read = set().union(*(owners[value] for value in step.reads))
        owners.update({value: read if value.is_alias else {value} for value in step.makes})
        last_read.update(dict.fromkeys(read, step))
    last_read.update({owner: None for value in fixed for owner in owners[value]})
    changed = []
    for step in steps:
        name = operator_name(step)
        is_candidate = (name in _IN_PLACE and len(step.args) <= 2) or name in _INTO_GRADIENT
        if is_candidate and isinstance(step.results, Value) and not step.kwargs:
            for args in (step.args, step.args[::-1])[: 1 + (name in _COMMUTING)]:
                target = args[0]
                if not isinstance(target, Value) or last_read.get(target) is not step:
                    continue
                if target.layout == step.results.layout and sum(target in owners[own] for own in step.reads) == 1:
                    kwargs = {} if name in _IN_PLACE else {"grad_input": target}
                    function = _IN_PLACE.get(name) or _INTO_GRADIENT[name]
                    step = dataclasses.replace(step, function=function, args=args, kwargs=kwargs)
                    break
        changed.append(step)
    return changed
