"""Lets ``torch.compile`` trace code that names the posed GPUs."""

from __future__ import annotations

import functools

import torch
import torch._dynamo
from torch._dynamo.backends import inductor, registry
from torch._subclasses.fake_tensor import FakeTensor

from torchrl_devicefix.testing.simulator import compiling, memory
from torchrl_devicefix.testing.simulator.cuda import arguments, stand_ins


def register() -> None:
    """A fake tensor is posed as a real one is: in the slot for native code, and on CUDA for Python."""
    for function in stand_ins.functions.values():
        if function.__module__ in ("torch", "torch.fft", "torch._VF"):
            torch._dynamo.allow_in_graph(function)
    registry._COMPILER_FNS["inductor"] = functools.partial(compiling.compile_graph, inductor.inductor)  # by optimize()
    normalize, stock_device = FakeTensor._normalize_fake_device, vars(FakeTensor)["device"].fget
    FakeTensor._normalize_fake_device = staticmethod(lambda device: normalize(arguments.slot(device)))  # type: ignore[method-assign]
    FakeTensor.device = property(lambda fake: memory.names.get(device := stock_device(fake), device))  # type: ignore[method-assign, assignment]
