"""The random numbers of an Evaluator. It draws what it would on stock, and training does not notice."""

from __future__ import annotations

import os
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torchrl_devicefix.devices.backends import CPU
from torchrl_devicefix.state.streams import process_state_kept, read_streams, set_streams

_DRAWING = {
    *(torch.rand, torch.randn, torch.randint, torch.randperm, torch.normal, torch.bernoulli, torch.multinomial),
    *(torch.poisson, torch.binomial, torch._standard_gamma, torch._sample_dirichlet, Tensor.bernoulli),
    *(Tensor.uniform_, Tensor.normal_, Tensor.random_, Tensor.bernoulli_, Tensor.exponential_, Tensor.geometric_),
    *(Tensor.cauchy_, Tensor.log_normal_, Tensor.multinomial, nn.init.uniform_, nn.init.normal_),
    nn.init.kaiming_uniform_,
}
_LIKE = {torch.rand_like: Tensor.uniform_, torch.randn_like: Tensor.normal_}


class Streams:
    """Each evaluation starts where the streams are. If they have not moved, it goes on where the last one ended."""

    def __init__(self) -> None:
        self._start: dict[str, Any] = {}
        self._end: dict[str, Any] = {}
        self._draws_in_background = True

    @contextmanager
    def borrowed(self, *devices: torch.device | None, policy: object) -> Iterator[None]:
        """For an evaluation that its caller waits for."""
        with process_state_kept(*devices, policy=policy):
            now = read_streams(devices, with_python=True)
            set_streams(self._continued(now), devices)
            yield
            self._start, self._end = now, read_streams(devices, with_python=True)

    @contextmanager
    def beside_training(self, now: dict[str, Any]) -> Iterator[None]:
        """For one in a thread, which cannot rewind. It draws on the host from a generator that starts at ``now``."""
        generator = torch.Generator().set_state(first := (now | self._continued(now))["cpu"])
        threads = torch.get_num_threads()
        try:
            with _DrawingFrom(generator) if self._draws_in_background else nullcontext():  # it slows every torch call
                yield
        finally:
            if torch.get_num_threads() != threads:  # starting workers lowers it
                torch.set_num_threads(threads)
        self._start, self._end = now, {"cpu": generator.get_state()}
        self._draws_in_background = not torch.equal(first, self._end["cpu"])

    def _continued(self, now: dict[str, Any]) -> dict[str, Any]:
        if torch.equal(now["cpu"], torch.Generator().manual_seed(torch.initial_seed()).get_state()):
            return {}  # the script has just seeded, and wants the same episodes
        unmoved = [name for name in self._end if name in now and _bytes(now[name]) == _bytes(self._start[name])]
        return {name: self._end[name] for name in unmoved} if "cpu" in unmoved else {}


class _DrawingFrom(TorchFunctionMode):
    """torch keeps its modes for each thread, and its default generators for the whole process."""

    def __init__(self, generator: torch.Generator) -> None:
        super().__init__()
        self.generator, self.owner = generator, _owner()

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        draws = not torch.compiler.is_compiling() and (func in _DRAWING or func in _LIKE)
        if not draws or self.owner != _owner() or not _needs_one(args, kwargs):
            return func(*args, **kwargs)
        if func in _DRAWING:
            return func(*args, **{**kwargs, "generator": self.generator})
        drawn = torch.empty_like(*args, **kwargs)
        _LIKE[func](drawn.detach(), generator=self.generator)
        return drawn


def _owner() -> tuple[int, int]:
    """A forked worker inherits the mode, and a factory may seed torch. Both then want the default generator."""
    return os.getpid(), torch.initial_seed()


def _needs_one(args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether the call draws from the host's default generator."""
    if args and isinstance(args[0], TensorDictBase):
        return False
    values = [*args, *kwargs.values()]
    tensors = [value.device for value in values if isinstance(value, Tensor)]
    device = kwargs.get("device") or (tensors[0] if tensors else torch.get_default_device())
    return torch.device(device).type == CPU.type and not any(isinstance(value, torch.Generator) for value in values)


def _bytes(state: Any) -> bytes:
    return state.numpy().tobytes() if isinstance(state, Tensor) else pickle.dumps(state)
