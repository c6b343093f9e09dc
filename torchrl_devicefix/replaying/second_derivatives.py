"""Joins a fused call's node to the graph that was built for its second derivative.

A pass over ``loss + penalty`` reaches both. Stock has one graph, in which the two gradients are summed on the way. So
that they round alike, the node hands its gradients to that graph, which waits for them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


class Junction:
    def __init__(self, node: Any, outputs: list[Tensor]) -> None:
        self._token = _Gate.apply(*outputs)
        self._gate = self._token.grad_fn
        self._gate._set_sequence_nr(max(node._sequence_nr() - 1, 0))  # the engine takes the latest node first

    def tied(self, grads: list[Tensor | None]) -> list[Tensor | None]:
        """The gradients, such that a pass through any of them includes the gate."""
        return [_Tie.apply(self._token, grad) if _has_a_graph(grad) else grad for grad in grads]

    def takes(self, grads: Sequence[Tensor | None]) -> bool:
        is_due = torch._C._will_engine_execute_node(self._gate)  # type: ignore[attr-defined]
        if is_due and self._gate.last_pass != torch._C._current_graph_task_id():
            self._gate.grads = tuple(grads)
            return True
        return False


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *outputs: Tensor) -> Tensor:
        ctx.grads, ctx.last_pass = (None,) * len(outputs), None
        ctx.set_materialize_grads(False)
        return outputs[0].new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple[Tensor | None, ...]:
        grads, ctx.grads, ctx.last_pass = ctx.grads, (None,) * len(ctx.grads), torch._C._current_graph_task_id()
        return grads


class _Tie(torch.autograd.Function):
    """It runs under the modes of the backward pass."""

    generate_vmap_rule = True

    @staticmethod
    def forward(token: Tensor, grad: Tensor) -> Tensor:
        return grad.detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.set_materialize_grads(False)

    @staticmethod
    def jvp(ctx: Any, _: None, tangent: Tensor) -> Tensor:
        return tangent

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[None, Tensor | None]:
        return None, grad


def _has_a_graph(grad: Tensor | None) -> bool:
    return grad is not None and torch.func.debug_unwrap(grad).requires_grad  # a mapped tensor denies it
