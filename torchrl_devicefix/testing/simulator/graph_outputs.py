"""Under ``mode="reduce-overhead"`` a compiled graph only lends its outputs, until the next step begins.

A step begins with a call of a compiled function, unless a backward pass is still due. Once the script has called
``cudagraph_mark_step_begin``, only that begins one. These are the rules of Inductor's CUDA graph trees.
"""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from torchrl_devicefix.testing.simulator import memory

_OVERWRITTEN = (
    "Error: accessing tensor output of CUDAGraphs that has been overwritten by a subsequent run. To prevent "
    "overwriting, clone the tensor outside of torch.compile() or call torch.compiler.cudagraph_mark_step_begin() "
    "before each model invocation."
)
_thread = threading.local()


class _Step:
    def __init__(self) -> None:
        self.number: int | None = None
        self.awaits_backward = False
        self.outputs: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def advance(self) -> None:
        trees = sys.modules.get("torch._inductor.cudagraph_trees")
        marked = trees.MarkStepBox.mark_step_counter if trees else 0
        number = marked or torch._dynamo.mutation_guard.GenerationTracker.generation
        if number != self.number and (marked or not self.awaits_backward):
            for storage in list(self.outputs):
                memory.withdraw(storage, _OVERWRITTEN)
            self.outputs.clear()
        self.number = number


def is_capturable(graph: torch.fx.GraphModule, kind: str) -> bool:
    """Inductor leaves out what touches the host or a second GPU, or writes to an input whose address may change."""
    values = tree_leaves([node.meta.get("val") for node in graph.graph.nodes])
    devices = {value.device for value in values if isinstance(value, torch.Tensor)}
    if len(devices) != 1 or devices.pop().type != "cuda":
        return False
    inputs = graph.graph.find_nodes(op="placeholder")
    written = {node.args[0] for node in graph.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)}
    metadata = getattr(torch._guards.TracingContext.try_get(), "fw_metadata", None)
    static = metadata.static_input_indices if metadata and kind != "bw" else ()
    return all(index in static for index, node in enumerate(inputs) if node in written)


def lent(run: Callable[[list[Any]], Any], kind: str) -> Callable[[list[Any]], Any]:
    def run_and_lend(inputs: list[Any]) -> Any:
        __tracebackhide__ = True
        given = _storages(inputs)
        step = vars(_thread).setdefault(str(next((storage.device for storage in given), None)), _Step())
        if kind != "bw":
            step.advance()
        outputs = run(inputs)
        step.outputs.update(_storages(outputs) - given)
        if kind != "inference":
            step.awaits_backward = kind == "fw"
        return outputs

    run_and_lend._boxed_call = True  # type: ignore[attr-defined]
    return run_and_lend


def _storages(values: Any) -> set[torch.UntypedStorage]:
    return {value.untyped_storage() for value in values if memory.on_device(value) and value.layout == torch.strided}
