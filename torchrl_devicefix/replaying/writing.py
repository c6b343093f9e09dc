"""Writes steps out as Python."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterable
from typing import Any

import numpy as np
import torch

from torchrl_devicefix.replaying.purity import NotReplayableError
from torchrl_devicefix.replaying.steps import NO_ANSWER, OUTSIDE, Step, Value

_CONSTANTS: tuple[type, ...] = (float, complex, range, np.generic, type(Ellipsis), torch.Size)
_CONSTANTS += (torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Generator)
# Overloads whose Python binding takes the same arguments, and costs half as much to call. Those of other overloads
# may not: that of add reads two numbers as a factor and a term.
BINDINGS = {
    getattr(getattr(torch.ops.aten, name), overload or "default"): getattr(holder, name)
    for holder, names in {
        torch._C.TensorBase: "view expand add_.Tensor mul_.Tensor mul_.Scalar relu_",
        torch._C._nn: "softplus mse_loss smooth_l1_loss elu silu gelu",
        torch._C._VariableFunctions: "transpose.int t permute unsqueeze squeeze squeeze.dim squeeze.dims select.int "
        "unbind.int split.Tensor detach clone cat stack mm bmm addmm add.Tensor sub.Tensor mul.Tensor mul.Scalar "
        "div.Tensor div.Scalar neg pow.Tensor_Scalar pow.Tensor_Tensor exp log log1p sqrt abs sgn relu tanh atanh "
        "sigmoid clamp clamp.Tensor clamp_min clamp_min.Tensor clamp_max clamp_max.Tensor sum sum.dim_IntList mean "
        "mean.dim min min.dim max max.dim where.self eq.Tensor eq.Scalar ne.Tensor ne.Scalar ge.Tensor ge.Scalar "
        "gt.Tensor gt.Scalar le.Tensor le.Scalar lt.Tensor lt.Scalar logical_and gather scatter.src scatter.value "
        "zeros scalar_tensor",
    }.items()
    for name, _, overload in (own.partition(".") for own in names.split())
}


class DivergedError(Exception):
    """The data would have led the call another way."""


class Writer:
    """Gives names to values and to the objects that the code needs. ``held`` has the tensors that it may refer to."""

    def __init__(self, held: Container[Any] = ()) -> None:
        self.names: dict[Value, str] = {}
        self.scope: dict[str, Any] = {"DivergedError": DivergedError, "set_grad": torch._C._set_grad_enabled}
        self.legend: list[str] = []
        self._held = held

    def variables(self, values: Iterable[Value]) -> str:
        return f"[{', '.join(self.names.setdefault(value, f'v{len(self.names)}') for value in values)}]"

    def function(self, parameters: str, lines: list[str]) -> Callable[..., Any]:
        source = f"def replay({parameters}):\n" + "".join(f"    {line}\n" for line in lines)
        exec(compile(source, "<replayed call>", "exec"), self.scope)
        return self.scope.pop("replay")  # or the two would be a cycle, and keep weights alive

    def body(self, steps: list[Step], kept: Container[Value], grad_mode: bool) -> list[str]:
        """It starts and ends in ``grad_mode``. Before it writes to a tensor from outside, it adds it to ``backups``."""
        last_use = {value: step for step in steps for value in (*step.makes, *step.reads)}
        made = {value for step in steps for value in step.makes}
        lines, current = [], grad_mode
        for step in steps:
            if step.grad_mode not in (None, current):
                lines.append(f"set_grad({(current := bool(step.grad_mode))})")
            for value in step.written:
                if value.memory is OUTSIDE:
                    lines.append(f"backups.append(((old := {self.text(value)}.data), old.clone()))")
            lines += self._lines(step)
            spent = [own for own in dict.fromkeys((*step.reads, *step.makes)) if last_use[own] is step]
            if spent := [own for own in spent if own in made and own not in kept]:
                lines.append(f"del {', '.join(map(self.text, spent))}")
        return lines + [f"set_grad({grad_mode})"] * (current != grad_mode)

    def text(self, part: Any) -> str:
        kind = type(part)
        if kind is Value:
            if part not in self.names:
                if part.tensor is None or (part.memory is OUTSIDE and part.tensor not in self._held):
                    raise NotReplayableError("uses a tensor that is neither given to it nor held by its module")
                self.names[part] = self.refer_to(part.tensor)
            return self.names[part]
        if part is None or kind in (bool, int, str) or (kind is float and math.isfinite(part)):
            return repr(part)
        if kind in (tuple, list):
            items = "".join(f"{self.text(item)}, " for item in part)
            return f"({items})" if kind is tuple else f"[{items}]"
        if kind is slice:
            bounds = part.start, part.stop, part.step
            return self.refer_to(part) if {*map(type, bounds)} <= {int, type(None)} else f"slice{self.text(bounds)}"
        if isinstance(part, _CONSTANTS):
            return self.refer_to(part)
        raise NotReplayableError(f"passes a {kind.__name__} to torch")

    def refer_to(self, obj: Any) -> str:
        self.scope[name := f"g{len(self.scope)}"] = obj
        self.legend.append(f"{name}: {self._description(obj)}")
        return name

    def _lines(self, step: Step) -> list[str]:
        function, args = step.function, step.args
        if isinstance(function, torch._ops.OpOverload):
            # A binding's own defaults differ from the operator's.
            omitted = [own for own in function._schema.arguments[len(args) :] if not own.kwarg_only]
            function, args = (
                BINDINGS.get(function, function._op),
                (*args, *(own.default_value for own in omitted)),
            )
        passed = [*map(self.text, args), *(f"{key}={self.text(own)}" for key, own in step.kwargs.items())]
        call = f"{self.refer_to(function)}({', '.join(passed)})"
        if step.answer is not NO_ANSWER:
            # 0.0 equals -0.0, and NaN nothing, so floats are compared as text.
            if "." in repr(step.answer) or "nan" in repr(step.answer):
                return [f"if repr({call}) != {repr(step.answer)!r}: raise DivergedError"]
            return [f"if {call} != {self.text(step.answer)}: raise DivergedError"]
        if not step.makes:
            return [call]
        self.variables(step.makes)
        checked = step.makes if step.has_open_shape else ()
        checks = [f"if {self.names[own]}.shape != {own.layout.shape}: raise DivergedError" for own in checked]
        return [f"{self._target(step.results)} = {call}", *checks]

    def _target(self, results: Any) -> str:
        if isinstance(results, list):
            return f"[{', '.join(map(self._target, results))}]"
        return "_" if results is None else self.names[results]

    def _description(self, obj: Any) -> str:
        if isinstance(obj, torch.Tensor):
            return f"tensor {id(obj)}" if obj in self._held else f"{obj.dtype} {obj.tolist()}"
        if isinstance(obj, torch.Generator):
            return f"generator {obj._cdata}"  # type: ignore[attr-defined]
        if callable(obj):
            return f"{getattr(getattr(obj, '__self__', None), '__name__', '')}.{getattr(obj, '__name__', '')}"
        return repr(obj)
