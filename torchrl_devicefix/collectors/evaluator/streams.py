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
        """For one in a thread, which cannot rewind. torch draws from generators that start at ``now``."""
        first = now | self._continued(now)
        generators = {name: torch.Generator(name).set_state(first[name]) for name in now if _has_generators(name)}
        threads = torch.get_num_threads()
        try:
            with _DrawingFrom(generators) if self._draws_in_background else nullcontext():  # it slows every torch call
                yield
        finally:
            if torch.get_num_threads() != threads:  # starting workers lowers it
                torch.set_num_threads(threads)
        self._start, self._end = now, {name: generator.get_state() for name, generator in generators.items()}
        self._draws_in_background = any(not torch.equal(first[name], end) for name, end in self._end.items())

    def _continued(self, now: dict[str, Any]) -> dict[str, Any]:
        if torch.equal(now["cpu"], torch.Generator().manual_seed(torch.initial_seed()).get_state()):
            return {}  # the script has just seeded, and wants the same episodes
        unmoved = [name for name in self._end if name in now and _bytes(now[name]) == _bytes(self._start[name])]
        return {name: self._end[name] for name in unmoved} if "cpu" in unmoved else {}


class _DrawingFrom(TorchFunctionMode):
    """torch keeps its modes for each thread, and its default generators for the whole process."""

    def __init__(self, generators: dict[str, torch.Generator]) -> None:
        super().__init__()
        self.generators, self.owner = generators, _owner()

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        draws = not torch.compiler.is_compiling() and (func in _DRAWING or func in _LIKE)
        generator = self.generators.get(_default_stream(args, kwargs)) if draws and self.owner == _owner() else None
        if generator is None:
            return func(*args, **kwargs)
        if func in _DRAWING:
            return func(*args, **{**kwargs, "generator": generator})
        drawn = torch.empty_like(*args, **kwargs)
        _LIKE[func](drawn.detach(), generator=generator)
        return drawn


def _owner() -> tuple[int, int]:
    """A forked worker inherits the mode, and a factory may seed torch. Both then want the default generator."""
    return os.getpid(), torch.initial_seed()


def _has_generators(device: str) -> bool:
    """A backend may have a default stream, and no way to make another."""
    try:
        torch.Generator(device)
    except RuntimeError:
        return False
    return True


def _default_stream(args: Any, kwargs: dict[str, Any]) -> str:
    """The device whose default generator the call draws from, if it does."""
    values = [*args, *kwargs.values()]
    if (args and isinstance(args[0], TensorDictBase)) or any(isinstance(value, torch.Generator) for value in values):
        return ""
    tensors = [value.device for value in values if isinstance(value, Tensor)]
    if kwargs.get("device") is None and tensors:
        return str(tensors[0])
    return str(torch.empty(0, device=kwargs.get("device")).device)  # with its index


def _bytes(state: Any) -> bytes:
    return state.numpy().tobytes() if isinstance(state, Tensor) else pickle.dumps(state)
