"""Writes the steps of a recording out as one Python function."""

from __future__ import annotations

import math
from collections.abc import Callable, Container
from typing import Any

import numpy as np
import torch

from torchrl_devicefix.replaying.arguments import Arguments, Outcome
from torchrl_devicefix.replaying.purity import NotReplayableError
from torchrl_devicefix.replaying.recorder import Recorder
from torchrl_devicefix.replaying.simplifying import simplified
from torchrl_devicefix.replaying.steps import NO_ANSWER, OUTSIDE, Step, Value

_CONSTANTS = (float, complex, range, np.generic, type(Ellipsis), torch.Size)
_CONSTANTS += (torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Generator)
# Methods that take an operator's arguments as they are, and cost half as much to call.
_METHODS = {"view", "expand", "transpose", "t", "permute", "unsqueeze", "squeeze", "select", "unbind", "detach"}
_METHODS |= {"mm", "bmm", "add", "sub", "mul", "relu", "tanh", "sigmoid", "exp", "log", "neg", "clone"}


class DivergedError(Exception):
    """The data would have led the call another way."""


class Program:
    """A recording that can be run. Two with equal ``text`` do the same."""

    def __init__(
        self, recorder: Recorder, arguments: Arguments, outcome: Outcome, result: Any, held: Container[Any]
    ) -> None:
        self._scope: dict[str, Any] = {"DivergedError": DivergedError, "set_grad": torch._C._set_grad_enabled}
        self._legend: list[str] = []
        self._held = held
        self._names = {recorder.value_of(own): f"x{place}" for place, own in enumerate(arguments.tensors)}
        if any(own in held for own in arguments.tensors):
            raise NotReplayableError("is given a tensor that it holds")
        outputs: set[Value] = set()

        def name_in_outcome(part: Any) -> str:
            if not isinstance(part, torch.Tensor):
                return self._global(part) if callable(part) else self._text(part)
            outputs.add(value := recorder.value_of(part))
            if value.tensor is not part or value.memory is not OUTSIDE:
                if vars(part):
                    raise NotReplayableError("returns a tensor with attributes")
                self._names.setdefault(value, f"v{len(self._names)}")
            return self._text(value)

        ending = outcome.code(result, name_in_outcome, held)
        steps, self._constants = simplified(recorder.steps, outputs)
        self._grad_mode = torch.is_grad_enabled()
        lines = [
            f"[{', '.join(f'x{place}' for place in range(len(arguments.tensors)))}] = tensors",
            f"[{', '.join(f'd{place}' for place in range(len(arguments.tensordicts)))}] = tensordicts",
            *self._body(steps, outputs),
            *ending,
        ]
        source = "def replay(tensors, tensordicts, backups):\n" + "".join(f"    {line}\n" for line in lines)
        self.text = source + "".join(f"# {line}\n" for line in self._legend)
        exec(compile(source, "<replayed call>", "exec"), self._scope)
        self._replay = self._scope.pop("replay")  # or the two would be a cycle, and keep weights alive
        self._streams = [_stream(source) for source in {source for step in steps for source in step.draws}]
        del self._names, self._held, self._constants

    def run(self, arguments: Arguments) -> Any:
        """Raises whatever a step raises, or ``DivergedError``, after it has undone what the earlier steps did."""
        states = [get() for get, _ in self._streams]
        backups: list[tuple[torch.Tensor, torch.Tensor]] = []
        try:
            return self._replay(arguments.tensors, arguments.tensordicts, backups)
        except BaseException as error:
            torch._C._set_grad_enabled(self._grad_mode)
            if isinstance(error, Exception):
                for (_, put), state in zip(self._streams, states, strict=True):
                    put(state)
                for target, old in reversed(backups):
                    target.copy_(old)
            raise

    def _body(self, steps: list[Step], outputs: set[Value]) -> list[str]:
        last_use = {value: step for step in steps for value in (*step.makes, *step.reads)}
        made = {value for step in steps for value in step.makes}
        lines, grad_mode = [], self._grad_mode
        for step in steps:
            if step.grad_mode not in (None, grad_mode):
                lines.append(f"set_grad({(grad_mode := bool(step.grad_mode))})")
            for value in step.written:
                if value.memory is OUTSIDE:
                    lines.append(f"backups.append(((old := {self._text(value)}.data), old.clone()))")
            lines += self._lines(step)
            # Memory is freed no later than the call itself would free it.
            spent = [own for own in dict.fromkeys((*step.reads, *step.makes)) if last_use[own] is step]
            if spent := [own for own in spent if own in made and own not in outputs]:
                lines.append(f"del {', '.join(map(self._text, spent))}")
        return lines + [f"set_grad({self._grad_mode})"] * (grad_mode != self._grad_mode)

    def _lines(self, step: Step) -> list[str]:
        passed = [*map(self._text, step.args), *(f"{key}={self._text(own)}" for key, own in step.kwargs.items())]
        call = f"{self._global(_callable(step))}({', '.join(passed)})"
        if step.answer is not NO_ANSWER:
            return [f"if {_differs(call, step.answer, self._text)}: raise DivergedError"]
        if not step.makes:
            return [call]
        for value in step.makes:
            self._names.setdefault(value, f"v{len(self._names)}")
        lines = [f"{self._target(step.results)} = {call}"]
        for value in step.makes if step.has_open_shape else ():
            lines.append(f"if {self._names[value]}.shape != {value.layout[0]}: raise DivergedError")
        return lines

    def _target(self, results: Any) -> str:
        if isinstance(results, list):
            return f"[{', '.join(map(self._target, results))}]"
        return "_" if results is None else self._names[results]

    def _text(self, part: Any) -> str:
        kind = type(part)
        if kind is Value:
            if part not in self._names:
                if part.tensor is None or (part.tensor not in self._held and part not in self._constants):
                    raise NotReplayableError("uses a tensor that is neither given to it nor held by its module")
                self._names[part] = self._global(part.tensor)
            return self._names[part]
        if part is None or kind in (bool, int, str) or (kind is float and math.isfinite(part)):
            return repr(part)
        if kind in (tuple, list):
            items = "".join(f"{self._text(item)}, " for item in part)
            return f"({items})" if kind is tuple else f"[{items}]"
        if kind is slice:
            return f"slice{self._text((part.start, part.stop, part.step))}"
        if isinstance(part, _CONSTANTS):
            return self._global(part)
        raise NotReplayableError(f"passes a {kind.__name__} to torch")

    def _global(self, obj: Any) -> str:
        self._scope[name := f"g{len(self._scope)}"] = obj
        self._legend.append(f"{name}: {self._description(obj)}")
        return name

    def _description(self, obj: Any) -> str:
        if isinstance(obj, torch.Tensor):
            return f"tensor {id(obj)}" if obj in self._held else f"constant {obj.dtype} {obj.tolist()}"
        if isinstance(obj, torch.Generator):
            return f"generator {obj._cdata}"  # type: ignore[attr-defined]
        holder = getattr(obj, "__self__", None)
        return f"{getattr(holder, '__name__', '')}.{obj.__name__}" if callable(obj) else repr(obj)


def _differs(call: str, answer: Any, text: Callable[[Any], str]) -> str:
    """0.0 equals -0.0, and NaN nothing, so floats are compared as text."""
    return f"{call} != {text(answer)}" if "." not in repr(answer) else f"repr({call}) != {repr(answer)!r}"


def _callable(step: Step) -> Any:
    function = step.function
    if not isinstance(function, torch._ops.OpOverload):
        return function
    if function._opname in _METHODS and isinstance(step.args[0], Value):
        return getattr(torch._C.TensorBase, function._opname)
    return function._op


def _stream(source: Any) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    """How to read and how to set the state of a generator, or of a device's default one."""
    if isinstance(source, torch.device) and source.type != "cpu":
        backend = torch.get_device_module(source)
        return lambda: backend.get_rng_state(source), lambda state: backend.set_rng_state(state, source)
    generator = source if isinstance(source, torch.Generator) else torch.default_generator
    return generator.get_state, generator.set_state
