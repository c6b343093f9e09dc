"""When compiled code has to leave its graph, so that a loss can follow a buffer that its network reassigns.

Whose buffer it is, the trained network's or the target's, shows only in which tensors share memory. torch.compile
reuses a graph whatever they share, so that cannot be decided inside one. It does compile anew when an answer that it
read from the sets below changes.
"""

from __future__ import annotations

import warnings

import torch
from torch import nn
from torch._dynamo.symbolic_convert import InstructionTranslator

from torchrl_devicefix.objectives.slots import functional_pairs

# The saved buffers of functional networks, as "Class.name". Others are caches, and not worth a graph break.
_held_twice: set[str] = set()
# The names of the classes that have reassigned one of them in compiled code.
_reassigning: set[str] = set()


def note_buffers(loss: nn.Module) -> None:
    for pairs in functional_pairs(loss) if "_modules" in vars(loss) else ():
        for own, _ in pairs:
            if own.saved and own.key[0] in own.owner._buffers:
                _held_twice.add(f"{type(own.owner).__name__}.{own.key[0]}")


def is_due_at(module: nn.Module, name: str, new: torch.Tensor | None) -> bool:
    """Whether to leave the graph for this assignment. ``+=`` assigns the tensor that is there already."""
    kind = type(module).__name__
    return f"{kind}.{name}" in _held_twice and module._buffers.get(name) is not new and _ask_to_leave(kind, name)


def is_due_after(network: nn.Module) -> bool:
    """Whether to leave the graph at the end of ``with params.to_module(network)``."""
    if not _reassigning or not may_leave():
        return False
    return any(type(module).__name__ in _reassigning for module in network.modules())


@torch.compiler.assume_constant_result
def may_leave() -> bool:
    tracer = InstructionTranslator.current_tx()
    return not (tracer.one_graph or tracer.error_on_graph_break)


@torch.compiler.assume_constant_result
def _ask_to_leave(kind: str, name: str) -> bool:
    if may_leave():
        _reassigning.add(kind)
    elif not torch.compiler.is_exporting():
        warnings.warn(
            f"{kind} reassigns its buffer {name!r} under fullgraph=True, where a loss and its network do not both get "
            "the new value. Change the buffer in place, or compile without fullgraph.",
            stacklevel=1,
        )
    return may_leave()
