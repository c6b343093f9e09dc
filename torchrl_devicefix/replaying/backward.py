"""The autograd node of a fused call, and the recordings of its backward passes."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from torchrl_devicefix.replaying import surroundings
from torchrl_devicefix.replaying.purity import NotReplayableError
from torchrl_devicefix.replaying.recorder import Recorder
from torchrl_devicefix.replaying.second_derivatives import Junction
from torchrl_devicefix.replaying.steps import (
    NO_ANSWER,
    OUTSIDE,
    Step,
    Value,
    found_in,
    have_the_same_bits,
    layout_of,
    replaced,
    share_memory,
)
from torchrl_devicefix.replaying.tuning import tuned
from torchrl_devicefix.replaying.writing import Writer

if TYPE_CHECKING:
    from torchrl_devicefix.replaying.fusing import Use

_MOST_PASSES = 8
_has_storage = torch._C._has_storage  # a batched gradient has none
_FREED = (
    "Trying to backward through the graph a second time (or directly access saved tensors after they have already been "
    "freed). Specify retain_graph=True if you need to backward through the graph a second time."
)
_CHANGED = (
    "one of the variables needed for gradient computation has been modified by an inplace operation: [{} {}] is at "
    "version {}; expected version {} instead."
)


class _Pass(NamedTuple):
    """For one choice of results and of weights."""

    replay: Callable[..., Any]
    slots: list[int]
    mask: int
    watchers: list[int]


class _Graph(NamedTuple):
    """``edges`` are the places where a node hands a gradient to an input, in the order in which the engine does."""

    inputs: list[Tensor]
    outputs: list[Tensor]
    edges: list[tuple[Any, int, int]]


class Stretch:
    """The part of a call's graph that one node stands for.

    Attributes:
        edges: The input that each gradient goes to. They are not summed here, so that they add up in stock's order.
        saved: What the graph saves, once for each slot.
        watched: The slots whose memory the script can write to.
        nodes: Those that the script still holds.
    """

    def __init__(self, steps: list[Step], inputs: list[Value], outputs: list[Value], use: Use) -> None:
        self._steps, self.inputs, self.outputs, self._use = steps, inputs, outputs, use
        self.saved: list[Value] = []
        self.watched: list[int] = []
        self.nodes: weakref.WeakSet[Any] = weakref.WeakSet()
        self._passes: dict[Any, _Pass] = {}
        packed: list[Tensor] = []

        def name_saved(step: Step, tensors: dict[Value, Tensor]) -> None:
            for tensor in packed:
                near = (own for own in (*step.makes, *step.reads) if _is_the_same(tensors[own], tensor))
                if (value := next(near, None)) is None:
                    raise NotReplayableError(f"saves a tensor within {step.function.__name__}")
                self.saved.append(value)
            packed.clear()

        try:
            graph = self._graph(None, packed.append, lambda _: torch.empty(0), name_saved)
        except (RuntimeError, IndexError) as error:
            raise NotReplayableError("has a graph that cannot be built on other data") from error
        self.edges = [inputs[place] for _, _, place in graph.edges]

    def backward(self, ctx: Any, grads: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        if ctx.junction is not None and ctx.junction.takes(grads):
            return [None] * len(self.edges)
        # Unless the script has named the tensors that it wants gradients for, all are wanted.
        wanted = None if torch.autograd._is_checkpoint_valid() else _wanted(ctx)
        key = wanted, *[None if grad is None else _has_storage(grad) and grad.stride() for grad in grads]
        is_plain = False not in key and is_plain_pass()
        if is_plain and (known := self._passes.get(key)):
            saved, first = ctx.saved, len(self.saved)
            if ctx.spent & known.mask:
                raise RuntimeError(_FREED)
            for place in known.watchers:
                if saved[first + place]._version != ctx.versions[place]:
                    self._unpack(saved, ctx.versions, [], self.watched[place])
            with torch._C._AutoDispatchBelowADInplaceOrView():
                found = known.replay(grads, saved)
        else:
            found, known = self._through_graph(ctx, grads, wanted, is_plain and len(self._passes) < _MOST_PASSES)
            if known.replay is not _unrecorded:
                self._passes[key] = known
            elif is_plain or not is_plain_pass():
                self._use.is_plain = False
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.spent |= known.mask
            for place in known.slots:
                ctx.saved[place] = None
        return found

    def _through_graph(self, ctx: Any, grads: Any, wanted: Any, record: bool) -> tuple[list[Any], _Pass]:
        """Go backward through the graph that the call would have built, which is given the tensors that it saved."""
        create_graph, slots = torch.is_grad_enabled(), itertools.count()
        saved = list(ctx.saved)  # a second derivative may need them after this node has let go of them
        if record:  # two places may hold one tensor now, and not the next time
            grads = replaced(grads, Tensor, Tensor.detach)
            distinct = {value: own.detach() for value, own in zip(self.saved, saved, strict=False) if own is not None}
            saved[: len(self.saved)] = [
                own if own is None else distinct[value] for value, own in zip(self.saved, saved, strict=False)
            ]
        real = dict(zip(self.inputs, ctx.handles, strict=True)) if create_graph else None
        used: list[int] = []
        graph = self._graph(real, lambda _: next(slots), functools.partial(self._unpack, saved, ctx.versions, used))
        found: list[Any] = [None] * len(graph.edges)
        hooks = [
            node.register_hook(lambda handed, _, place=place, at=at: found.__setitem__(place, handed[at]))
            for place, (node, at, _) in enumerate(graph.edges)
        ]
        given = [(output, grad) for output, grad in zip(graph.outputs, grads, strict=True) if grad is not None]
        asked = {edge[2] for place, edge in enumerate(graph.edges) if wanted is None or wanted[place]}

        def run() -> list[Any]:
            if given and asked:
                outputs, roots = zip(*given, strict=True)
                inputs = [graph.inputs[place] for place in sorted(asked)]
                torch.autograd.grad(outputs, inputs, roots, True, create_graph, allow_unused=True)
            result, found[:] = list(found), [None] * len(found)
            return result

        expected = run()
        watchers = [place for place, slot in enumerate(self.watched) if slot in used]
        spent = [*set(used), *(len(self.saved) + place for place in watchers)]
        replay = self._recorded(run, grads, saved, used, expected) if record else _unrecorded
        for hook in hooks:
            hook.remove()
        if create_graph:
            with surroundings.as_at_a_call():
                ctx.junction = Junction(ctx, graph.outputs)
            expected = ctx.junction.tied(expected)
        return expected, _Pass(replay, spent, sum(1 << slot for slot in set(used)), watchers)

    def _recorded(
        self, run: Callable[[], Any], grads: Any, saved: list[Any], used: list[int], expected: Any
    ) -> Callable[..., Any]:
        """The pass as a function, if that gives the same bits."""
        given = list(found_in((grads, saved), Tensor))
        recorder, writer = Recorder(given, hears_calls=False), Writer()
        with recorder.listening():
            found = replaced(run(), Tensor, recorder.value_of)
        if recorder.refusal or not all(map(_only_computes, recorder.steps)):
            return _unrecorded
        steps = [dataclasses.replace(step, grad_mode=None) for step in recorder.steps]
        steps, found = tuned(steps, set(), found, set(found_in(found, Value)))
        places = [(grad, f"grads[{place}]") for place, grad in enumerate(grads) if grad is not None]
        places += [(saved[slot], f"saved[{slot}]") for slot in used]
        writer.names = {recorder.value_of(tensor): name for tensor, name in places}
        try:
            lines = [*writer.body(steps, set(found_in(found, Value)), False), f"return {writer.text(found)}"]
            replay = writer.function("grads, saved", lines)
            with torch._C._AutoDispatchBelowADInplaceOrView():
                return replay if all(map(have_the_same_bits, replay(grads, saved), expected)) else _unrecorded
        except (NotReplayableError, RuntimeError, TypeError):
            return _unrecorded

    def _unpack(self, saved: list[Any], versions: list[int], used: list[int], slot: int) -> Tensor:
        if (tensor := saved[slot]) is None:
            raise RuntimeError(_FREED)
        if slot in self.watched:
            place = self.watched.index(slot)
            if (version := saved[len(self.saved) + place]._version) != versions[place]:
                raise RuntimeError(_CHANGED.format(tensor.type(), list(tensor.shape), version, versions[place]))
        used.append(slot)
        return tensor

    def _graph(self, real: Any, pack: Any, unpack: Any, after: Callable[..., None] | None = None) -> _Graph:
        """Zeros serve as data, since a backward pass reads only what was saved. ``real`` joins it to the script's."""
        tensors: dict[Value, Tensor] = {}

        def tensor_of(value: Value) -> Tensor:
            return tensors[value] if value in tensors else tensors.setdefault(value, value.layout.zeros())

        with surroundings.as_at_a_call(), torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            for value in self.inputs:
                tensors[value] = _tracked_view(real[value] if real else tensor_of(value).requires_grad_())
            for step in self._steps:
                args, kwargs = replaced((step.args, step.kwargs), Value, tensor_of)
                results = step.function(*args, **kwargs)
                pairs = (
                    zip(step.results, results, strict=True)
                    if isinstance(step.results, list)
                    else [(step.results, results)]
                )
                tensors.update({value: tensor for value, tensor in pairs if value is not None})
                if after is not None:
                    after(step, tensors)
        inputs, outputs = ([tensors[value] for value in values] for values in (self.inputs, self.outputs))
        return _Graph(inputs, outputs, _edges(inputs, outputs))


class Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parcel: tuple[Stretch, Any, Any, Any], *inputs: Tensor) -> tuple[Tensor, ...]:
        stretch, results, saved, ctx.handles = parcel
        ctx.stretch, ctx.saved, ctx.spent, ctx.junction = stretch, saved, 0, None
        stretch.nodes.add(ctx)
        ctx.versions = [own._version for own in saved[len(stretch.saved) :]]
        ctx.set_materialize_grads(False)
        return tuple(map(Tensor.detach, results))  # a result that is also saved would make a cycle

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *ctx.stretch.backward(ctx, grads)


def is_plain_pass() -> bool:
    return not torch.is_grad_enabled() and not surroundings.objection()


def _tracked_view(tensor: Tensor) -> Tensor:
    """A weight that has been frozen since the call is still part of the call's graph."""
    if tensor.requires_grad:
        return tensor[...]
    view = tensor.requires_grad_()[...]
    tensor.requires_grad_(False)
    return view


def _unrecorded(*args: Any) -> None:
    """Marks a pass that has to go through the graph."""


def _only_computes(step: Step) -> bool:
    writes_outside = any(value.memory is OUTSIDE for value in step.written)
    return step.answer is NO_ANSWER and not (step.has_open_shape or step.draws or writes_outside)


def _edges(inputs: list[Tensor], outputs: list[Tensor]) -> list[tuple[Any, int, int]]:
    places = {own.grad_fn: place for place, own in enumerate(inputs)}
    nodes = list(dict.fromkeys(own.grad_fn for own in outputs))
    met, edges = set(nodes), []
    for node in nodes:
        for at, (following, _) in enumerate(node.next_functions):  # type: ignore[union-attr]
            if following in places:
                edges.append((node, at, places[following]))
            elif following is not None and following not in met:
                met.add(following)
                nodes.append(following)
    return sorted(edges, key=lambda edge: (-edge[0]._sequence_nr(), edge[1]))  # type: ignore[union-attr]


def _wanted(ctx: Any) -> tuple[bool, ...]:
    def is_wanted(node: Any) -> bool:
        try:
            return torch._C._will_engine_execute_node(node)  # type: ignore[attr-defined]
        except RuntimeError:  # torch refuses to answer for a leaf that `autograd.grad` was asked for
            return True

    return tuple(is_wanted(node) for node, _ in ctx.next_functions)


def _is_the_same(a: Tensor, b: Tensor) -> bool:
    return share_memory(a, b) and layout_of(a) == layout_of(b)
