"""A probabilistic module's ``generator=`` decides its samples on whichever device it runs.

The generator stays the user's object, on its own device, so that seeding, sharing and saving it go on working. For
each sample it seeds the default stream of the other device, which is put back afterwards.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple, cast

import torch
from tensordict.nn import ProbabilisticTensorDictModule, probabilistic
from torchrl.modules.tensordict_module import probabilistic as safe_probabilistic

from torchrl_devicefix.devices.backends import CPU, is_capturing
from torchrl_devicefix.state.streams import read_streams, set_streams
from torchrl_devicefix.swap import Fix, Upstream, changed_results, fix_function

FIX = Fix(
    "modules.generator",
    "A probabilistic module that is on another device than its generator= draws from the global stream instead.",
    remedy="The generator decides its samples on any device, and the global streams are left alone.",
)


class _Elsewhere(NamedTuple):
    generator: torch.Generator
    device: torch.device


# On no drop-in, since only the wrapped `_use_generator` understands the result.
@fix_function(FIX, "_resolve_generator", cast(Any, ProbabilisticTensorDictModule))
def _resolve_generator(module: Any, upstream: Upstream, tensordict: Any) -> Any:
    generator, write_back = upstream(tensordict)
    if generator is None or torch.compiler.is_compiling():  # compiled code ignores it on any device
        return generator, write_back
    parameters = tensordict.select(*module.in_keys, strict=False).values(True, True)
    device = next((value.device for value in parameters if isinstance(value, torch.Tensor)), generator.device)
    if device.type in (generator.device.type, "meta") or is_capturing(device) or _draws_on_the_host(device):
        return generator, write_back
    changed_results(FIX)
    return _Elsewhere(generator, device), write_back and (lambda _: write_back(generator))


def _draws_on_the_host(device: torch.device) -> bool:
    """Upstream's way works for an accelerator that has no stream of its own."""
    streams = read_streams([device])
    return device != CPU and torch.equal(streams["cpu"], streams.get(str(device), streams["cpu"]))


@fix_function(FIX, "_use_generator", probabilistic)
@fix_function(FIX, "use_generator", safe_probabilistic)
def _use_generator(upstream: Upstream, generator: Any) -> Any:
    return _seeded_by(*generator) if isinstance(generator, _Elsewhere) else upstream(generator)


@contextlib.contextmanager
def _seeded_by(generator: torch.Generator, device: torch.device) -> Iterator[None]:
    seed = int(torch.randint(2**62, (), generator=generator, device=generator.device))
    before = read_streams([device])
    try:
        set_streams({name: torch.Generator(name).manual_seed(seed).get_state() for name in before}, [device])
        yield
    finally:
        set_streams(before, [device])
