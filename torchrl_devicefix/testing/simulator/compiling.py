"""``torch.compile`` on the device. Inductor writes code for devices that it knows, so ATen's operators run instead."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from torchrl_devicefix.testing.simulator.memory import on_device


def register() -> None:
    inductor = torch._TorchCompileInductorWrapper.__call__

    @functools.wraps(inductor)
    def compile_graph(self: Any, graph: torch.fx.GraphModule, inputs: Any, **options: Any) -> Any:
        if _uses_device(graph):
            return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
        return inductor(self, graph, inputs, **options)

    torch._TorchCompileInductorWrapper.__call__ = compile_graph  # type: ignore[method-assign, assignment]


def _uses_device(graph: torch.fx.GraphModule) -> bool:
    parts = (part for part in graph.modules() if isinstance(part, torch.fx.GraphModule))
    values = [node.meta.get("example_value") for part in parts for node in part.graph.nodes]
    return any(map(on_device, tree_leaves(values)))
