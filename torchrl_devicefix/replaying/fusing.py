"""Runs a call below autograd, and gives its results one node in place of a graph.

A result that the call also goes on with, such as an actor's ``loc``, starts a new node, so that a hook on it or a
gradient with respect to it finds what it would find in the call's own graph.
"""

from __future__ import annotations

import collections
import dataclasses
import operator
from collections.abc import Iterator, Sized
from typing import Any

import torch

from torchrl_devicefix.replaying.backward import Node, Stretch, is_plain_pass
from torchrl_devicefix.replaying.purity import NotReplayableError, is_reviewed
from torchrl_devicefix.replaying.simplifying import is_view, needed, operator_name
from torchrl_devicefix.replaying.steps import OUTSIDE, Step, Value, found_in
from torchrl_devicefix.replaying.tuning import tuned
from torchrl_devicefix.replaying.writing import BINDINGS, Writer

# A node frees what it has saved all at once, and larger calls spend their time on arithmetic.
MOST_BYTES = 16 << 20
# One result keeps what all the results of its node have saved, so a script may hold only this many nodes.
MOST_HELD = 4
# Reviewed: their derivatives do not branch on data, and take the same arithmetic while they are recorded.
_DIFFERENTIATED = frozenset(
    """addmm mm bmm convolution t transpose view _unsafe_view expand unsqueeze squeeze permute select slice split alias
    split_with_sizes unbind cat stack clone _to_copy add add_ sub rsub mul div neg exp log log1p expm1 sqrt rsqrt pow
    abs reciprocal tanh atanh sigmoid relu relu_ softplus elu leaky_relu gelu silu mish hardtanh clamp clamp_min
    clamp_max sum mean std var min max minimum maximum amax amin where mse_loss smooth_l1_loss huber_loss _softmax
    _log_softmax logsumexp gather native_layer_norm""".split()  # noqa: SIM905 - a list would take a page
)
_HOOKS = operator.attrgetter("_backward_hooks")


class Use:
    """How the script has gone backward through the results of a recording."""

    def __init__(self) -> None:
        self.plain_passes = 0
        self.is_plain = True
        self.obstacle: str | None = None
        self.weights: list[torch.Tensor] = []
        self.nodes: list[Sized] = []
        self._is_watching = True
        self._last_pass = -1

    def watch(self, results: list[torch.Tensor]) -> None:
        for result in results if self._is_watching and self.is_plain and not self.obstacle else ():
            if result.grad_fn is not None:
                result.grad_fn.register_prehook(self._note)

    def allows_fusing(self) -> bool:
        """A node also visits the weights that a pass does not reach, which their hooks and DDP's would notice."""
        self._is_watching = False
        is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        has_room = max(map(len, self.nodes)) < MOST_HELD
        return self.is_plain and has_room and not is_distributed and not any(map(_HOOKS, self.weights))

    def _note(self, _: object) -> None:
        self.is_plain &= is_plain_pass()
        self.plain_passes += self._last_pass != torch._C._current_graph_task_id()
        self._last_pass = torch._C._current_graph_task_id()


def body(writer: Writer, recorded: list[Step], outputs: list[Value], use: Use) -> list[str]:
    """The code between the arguments and the results. Raises ``NotReplayableError`` if the call needs its graph."""
    steps = needed(recorded, set(outputs))
    memories = [id(value.memory) for value in outputs]
    if id(OUTSIDE) in memories or len(set(memories)) < len(memories):
        raise NotReplayableError("returns views")
    graph = needed(list(_differentiated(steps)), set(outputs))
    if sum(value.layout.bytes for step in graph for value in step.makes if not value.is_alias) > MOST_BYTES:
        raise NotReplayableError("is large")
    stretches = _stretches(graph, outputs, use)
    lowered = list(_lowered(steps))
    made = {value: step for step in lowered for value in step.makes}
    use.weights = [own.tensor for stretch in stretches for own in stretch.inputs if own.tensor is not None]
    use.nodes = [stretch.nodes for stretch in stretches]
    by_memory = {id(value.memory): value for value in outputs}
    handed_on = []
    for stretch in stretches:
        bases = [_base(own, made) if own.memory is OUTSIDE else by_memory.get(id(own.memory)) for own in stretch.saved]
        stretch.watched = [place for place, base in enumerate(bases) if base is not None]
        handed_on.append([*stretch.saved, *filter(None, bases)])
    results = {*outputs, *(value for stretch in stretches for value in stretch.outputs)}
    lowered, handed_on = tuned(lowered, results, handed_on, set())
    writes_outside = any(value.memory is OUTSIDE for step in lowered for value in step.written)
    # The second of these would not count the writes.
    below = torch._C._AutoDispatchBelowAutograd if writes_outside else torch._C._AutoDispatchBelowADInplaceOrView
    kept = {*results, *found_in(handed_on, Value)}
    lines = _lasting_views(writer, lowered) + writer.body(lowered, kept, False)
    lines = [
        "set_grad(False)",
        f"with {writer.refer_to(below)}():",
        *(f"    {line}" for line in lines),
        "set_grad(True)",
    ]
    tracked: dict[Value, str] = {}
    for stretch, saved_values in zip(stretches, handed_on, strict=True):
        edges = [tracked.get(value) or writer.text(value) for value in stretch.edges]
        handles = "".join(f"{_handle(writer, value, tracked)}, " for value in stretch.inputs)
        tracked.update({value: f"{writer.text(value)}_" for value in stretch.outputs})
        parts = writer.refer_to(stretch), writer.text(stretch.outputs), writer.text(saved_values), f"({handles})"
        parcel = f"({', '.join(parts)})"
        names = ", ".join(tracked[value] for value in stretch.outputs)
        lines.append(
            f"[{names}] = {writer.refer_to(super(torch.autograd.Function, Node).apply)}({parcel}, {', '.join(edges)})"
        )
    return lines + [f"{writer.text(value)} = {tracked[value]}" for value in outputs if value in tracked]


def _handle(writer: Writer, value: Value, tracked: dict[Value, str]) -> str:
    """Where a second derivative joins the graph. A result's own history changes if the script writes to it."""
    if value not in tracked:
        return writer.text(value)
    return f"{writer.refer_to(torch.ops.aten._unsafe_view.default._op)}({tracked[value]}, {value.layout.shape})"


def _differentiated(steps: list[Step]) -> Iterator[Step]:
    """The operators and the autograd functions that make the graph."""
    for step in steps:
        if not step.grad_mode or not any(value.requires_grad for value in (*step.makes, *step.written)):
            continue
        function: Any = step.autograd_function
        if step.inner is not None and not function:
            yield from _differentiated(step.inner)
            continue
        # The backward method of a user's function runs at each pass.
        is_known = is_reviewed(function.__module__) if function else operator_name(step) in _DIFFERENTIATED
        if step.draws or step.has_open_shape or not is_known:
            raise NotReplayableError(f"differentiates {step.function.__name__}")
        yield step


def _lowered(steps: list[Step]) -> Iterator[Step]:
    """Below autograd no result requires a gradient, so a call that could notice this gives way to its operators."""
    for step in steps:
        notices = step.grad_mode or any(value.requires_grad and value.tensor is None for value in step.reads)
        inner = step.inner if step.function.__name__ != "__get__" and step.makes + step.written else None
        comes_apart = not step.has_open_shape and {own for part in inner or () for own in part.makes} >= {*step.makes}
        if inner and comes_apart and (notices or all(own in BINDINGS for own in step.operators)):
            yield from _lowered(inner)
        elif inner and notices:
            raise NotReplayableError(f"cannot take {step.function.__name__} apart")
        else:
            yield dataclasses.replace(step, grad_mode=False if _detaches_a_weight(step) else None)


def _detaches_a_weight(step: Step) -> bool:
    return is_view(step) and step.reads[0].memory is OUTSIDE and any(own._opname == "detach" for own in step.operators)


def _stretches(steps: list[Step], outputs: list[Value], use: Use) -> list[Stretch]:
    if len({value.layout.device for step in steps for value in step.makes}) != 1:
        raise NotReplayableError("has its graph on several devices")
    sharers = collections.Counter(id(value.memory) for step in steps for value in step.makes)
    groups: list[list[Step]] = [[]]
    made: set[Value] = set()
    for step in steps:
        if made.intersection(step.reads).intersection(outputs):
            groups.append([])
            made = set()
        if any(value not in made or sharers[id(value.memory)] > 1 for value in step.written):
            raise NotReplayableError("changes a view in place")
        groups[-1].append(step)
        made.update(step.makes)
    stretches, known = [], set()
    for place, group in enumerate(groups):
        own = [value for step in group for value in step.makes if value.requires_grad]
        later = {*outputs, *(value for rest in groups[place + 1 :] for step in rest for value in step.reads)}
        read = dict.fromkeys(value for step in group for value in step.reads if value.requires_grad)
        inputs = [value for value in read if value not in own]
        if any(value not in known and value.tensor is None for value in inputs):
            raise NotReplayableError("is given a tensor that requires a gradient")
        if any(value.tensor is not None and not value.tensor.is_leaf for value in inputs):
            raise NotReplayableError("holds a tensor that has a graph")
        stretches.append(Stretch(group, inputs, [value for value in own if value in later], use))
        known.update(own)
    if any(value.requires_grad and value not in known for value in outputs):
        raise NotReplayableError("returns a tensor whose graph was not seen")
    return stretches


def _base(value: Value, made: dict[Value, Step]) -> Value:
    """The tensor from outside whose version a view shares."""
    while value in made and made[value].function.__name__ != "__get__":
        value = made[value].reads[0]
    return value


def _lasting_views(writer: Writer, steps: list[Step]) -> list[str]:
    """Takes the views of weights out of ``steps``, and makes them only when a weight has other memory."""
    lasting: list[Step] = []
    views: set[Value] = set()
    for step in steps:
        if is_view(step) and all(
            own in views or (own.memory is OUTSIDE and own.tensor is not None) for own in step.reads
        ):
            lasting.append(step)
            views.update(step.makes)
    if not lasting:
        return []
    steps[:] = [step for step in steps if step not in lasting]
    bases = list(dict.fromkeys(own for step in lasting for own in found_in(step.args, Value) if own not in views))
    writer.scope["addresses"] = None
    # Names of their own, since the function that runs under autograd has the same globals.
    return [
        f"global addresses, {writer.variables(views)[1:-1]}",
        f"if addresses != (now := list(map({writer.refer_to(torch.Tensor.data_ptr)}, {writer.text(bases)}))):",
        *(f"    {line}" for line in writer.body(lasting, views, False)),
        "    addresses = now",
    ]
