"""``torch.compile`` on the device. Inductor writes code for devices that it knows, so ATen's operators run instead."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from torchrl_devicefix.testing.simulator import graph_outputs
from torchrl_devicefix.testing.simulator.memory import on_device


def register() -> None:
    inductor, other = torch._TorchCompileInductorWrapper.__call__, torch._TorchCompileWrapper.__call__

    @functools.wraps(inductor)
    def with_inductor(self: Any, graph: torch.fx.GraphModule, inputs: Any, **options: Any) -> Any:
        __tracebackhide__ = True
        stock = functools.partial(inductor, self, **options)
        return compile_graph(stock, graph, inputs, self.config.get("triton.cudagraphs"))

    @functools.wraps(other)
    def with_other(self: Any, graph: torch.fx.GraphModule, inputs: Any) -> Any:
        __tracebackhide__ = True
        stock = functools.partial(other, self)
        return compile_graph(stock, graph, inputs, True) if self.compiler_name == "cudagraphs" else stock(graph, inputs)

    torch._TorchCompileInductorWrapper.__call__ = with_inductor  # type: ignore[method-assign, assignment]
    torch._TorchCompileWrapper.__call__ = with_other  # type: ignore[method-assign, assignment]


def compile_graph(
    stock: Callable[..., Any], graph: torch.fx.GraphModule, inputs: Any, cudagraphs: bool | None = None
) -> Any:
    """Only a graph that stays on the host goes to the ``stock`` backend."""
    __tracebackhide__ = True
    if not _uses_device(graph):
        return stock(graph, inputs)
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch import config as aot_config
    from torch._functorch.partitioners import min_cut_rematerialization_partition
    from torch._inductor import config

    is_replayed = config.triton.cudagraphs if cudagraphs is None else cudagraphs
    backend = aot_autograd(
        **{f"{kind}_compiler": functools.partial(_runner, kind, is_replayed) for kind in ("fw", "bw", "inference")},
        partition_fn=min_cut_rematerialization_partition,
        keep_inference_input_mutations=True,
    )
    with aot_config.patch(graphsafe_rng_functionalization=False):  # that would hand our generators to C++
        return backend(graph, inputs)


def _runner(kind: str, is_replayed: bool, graph: torch.fx.GraphModule, inputs: Any) -> Any:
    from torch._dynamo.backends.debugging import boxed_nop

    run = boxed_nop(graph, inputs)
    return graph_outputs.lent(run, kind) if is_replayed and graph_outputs.is_capturable(graph, kind) else run


def _uses_device(graph: torch.fx.GraphModule) -> bool:
    parts = (part for part in graph.modules() if isinstance(part, torch.fx.GraphModule))
    values = [node.meta.get("example_value") for part in parts for node in part.graph.nodes]
    return any(map(on_device, tree_leaves(values)))
