"""Runs the CPU's random kernels on the streams of the posed GPUs."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch

from torchrl_devicefix.testing.simulator.generator import CountingGenerator, own_generator

_lock = threading.RLock()
_thread = threading.local()


def run(op: torch._ops.OpOverload, device: torch.device, args: list[Any], kwargs: dict[str, Any]) -> Any:
    __tracebackhide__ = True
    names = [argument.name for argument in op._schema.arguments]
    named = dict(zip(names, args, strict=False)) | kwargs
    given = named.get("generator")
    stream: CountingGenerator = torch.cuda.default_generators[device.index] if given is None else own_generator(given)  # type: ignore[assignment]
    with _lock:
        getattr(_thread, "offsets", {}).setdefault(stream, stream.get_offset())
        source = stream.for_one_kernel()
    if "generator" in names:
        return op(**named | {"generator": source})
    with _lock:  # dropout, for one, can draw only from the CPU's default stream
        host_state = torch.get_rng_state()
        torch.set_rng_state(source.get_state())
        try:
            return op(*args, **kwargs)
        finally:
            torch.set_rng_state(host_state)


@contextlib.contextmanager
def taken_back() -> Iterator[None]:
    """The block's draws leave their streams where they were."""
    _thread.offsets = {}
    try:
        yield
    finally:
        for stream, offset in vars(_thread).pop("offsets").items():
            stream.set_offset(offset)
