"""A recording in the form that is run."""

from __future__ import annotations

from collections.abc import Callable, Container
from typing import Any

import torch

from torchrl_devicefix.replaying import fusing
from torchrl_devicefix.replaying.arguments import Arguments, Outcome
from torchrl_devicefix.replaying.purity import NotReplayableError
from torchrl_devicefix.replaying.recorder import Recorder
from torchrl_devicefix.replaying.simplifying import simplified
from torchrl_devicefix.replaying.steps import OUTSIDE, Value, have_the_same_bits
from torchrl_devicefix.replaying.writing import Writer

# Plain backward passes before they are replayed too. It takes about as many to win back the time that this costs.
PASSES_BEFORE_FUSING = 24
_PARAMETERS = "tensors, tensordicts, backups"


class Program:
    """It starts by running under autograd, which then builds the call's own graph. Two with equal ``text`` agree."""

    def __init__(
        self, recorder: Recorder, arguments: Arguments, outcome: Outcome, result: Any, held: Container[Any]
    ) -> None:
        if any(own in held for own in arguments.tensors):
            raise NotReplayableError("is given a tensor that it holds")
        self._held, self._steps, self._grad_mode = held, recorder.steps, torch.is_grad_enabled()
        self._inputs = list(map(recorder.value_of, arguments.tensors))
        for value in self._inputs:
            value.tensor = None
        self._start = f"[{', '.join(f'd{place}' for place in range(len(arguments.tensordicts)))}] = tensordicts"
        self._outputs: dict[Value, None] = {}
        self._writer = writer = Writer(held)
        writer.variables(self._inputs)
        self._ending = outcome.code(result, lambda part: self._name(recorder, part), held)
        self._named_first = dict(writer.names)
        self.use = fusing.Use()
        tracked = [value for value in self._outputs if value.requires_grad]
        watching = [f"{writer.refer_to(self.use.watch)}({writer.text(tracked)})"] * bool(tracked and self._grad_mode)
        body = writer.body(simplified(self._steps, set(self._outputs)), self._outputs, self._grad_mode)
        self._graphed = self._function([*body, *watching, *self._ending])
        self._body = body
        self.text = "\n".join([*body, *self._ending, *writer.legend])
        self.fused: Callable[..., Any] | None = None
        self._streams = [_stream(source) for source in {source for step in self._steps for source in step.draws}]
        if not watching:
            self._steps = []

    def run(self, arguments: Arguments) -> Any:
        """Raises whatever a step raises, or ``DivergedError``, after it has undone what the earlier steps did."""
        if self._steps and self.use.is_plain and self.use.plain_passes >= PASSES_BEFORE_FUSING:
            self._fuse(arguments)
        replay = self.fused if self.fused is not None and self.use.allows_fusing() else self._graphed
        return self._attempt(replay, arguments)

    def _attempt(self, replay: Callable[..., Any], arguments: Arguments, is_trial: bool = False) -> Any:
        states = [get() for get, _ in self._streams]
        backups: list[tuple[torch.Tensor, torch.Tensor]] = []
        undo = is_trial
        try:
            return replay(arguments.tensors, arguments.tensordicts, backups)
        except BaseException as error:
            torch._C._set_grad_enabled(self._grad_mode)
            undo = isinstance(error, Exception)
            raise
        finally:
            if undo:
                for (_, put), state in zip(self._streams, states, strict=True):
                    put(state)
                for target, old in reversed(backups):
                    target.copy_(old)

    def _name(self, recorder: Recorder, part: Any) -> str:
        if not isinstance(part, torch.Tensor):
            return self._writer.refer_to(part) if callable(part) else self._writer.text(part)
        value = recorder.used(part)
        if recorder.refusal:
            raise NotReplayableError(recorder.refusal)
        if value not in self._inputs and not (value.tensor is part and value.memory is OUTSIDE):
            if vars(part):
                raise NotReplayableError("returns a tensor with attributes")
            self._outputs[value] = None
            self._writer.variables([value])
        return self._writer.text(value)

    def _function(self, body: list[str]) -> Callable[..., Any]:
        start = [f"{self._writer.variables(self._inputs)} = tensors", self._start]
        return self._writer.function(_PARAMETERS, [*start, *body])

    def _fuse(self, arguments: Arguments) -> None:
        steps, self._steps = self._steps, []
        self._writer.names = dict(self._named_first)
        try:
            body = fusing.body(self._writer, steps, list(self._outputs), self.use)
        except NotReplayableError as error:
            self.use.obstacle = str(error)
            return
        outputs = f"return {self._writer.variables(self._outputs)}"
        graphed, fused = (self._attempt(self._function([*own, outputs]), arguments, True) for own in (self._body, body))
        if all(map(have_the_same_bits, graphed, fused)):
            self.fused = self._function([*body, *self._ending])
        else:
            self.use.obstacle = "gives other bits below autograd"


def _stream(source: Any) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    """How to read and how to set the state of a generator, or of a device's default one."""
    if isinstance(source, torch.device) and source.type != "cpu":
        backend = torch.get_device_module(source)
        return lambda: backend.get_rng_state(source), lambda state: backend.set_rng_state(state, source)
    generator = source if isinstance(source, torch.Generator) else torch.default_generator
    return generator.get_state, generator.set_state
