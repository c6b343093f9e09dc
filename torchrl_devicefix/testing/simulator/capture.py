"""What a CUDA graph holds: the captured kernels, with the memory and the host's values that they were given.

During a capture the kernels do run, since only that gives the shapes of their results. Its end takes back every
write and fills every result with NaN or -1, as if nothing had run.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from torchrl_devicefix.testing.simulator import draws, memory
from torchrl_devicefix.testing.simulator.memory import on_device, to_host


class _Thread(threading.local):
    recording: Recording | None = None


_thread = _Thread()


def current() -> Recording | None:
    return _thread.recording


class _Step(NamedTuple):
    launch: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: list[torch.Tensor | None]  # None for an argument that was returned again


class Recording:
    """Creating one starts the capture, in this thread."""

    def __init__(self) -> None:
        if current():
            raise self.spoil()
        self._steps: list[_Step] = []
        self._overwritten: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._made: dict[int, torch.Tensor] = {}
        self._is_spoilt = False
        _thread.recording = self

    def record(
        self, launch: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], written: Iterable[Any] = ()
    ) -> Any:
        __tracebackhide__ = True
        for tensor in written:
            if isinstance(tensor, torch.Tensor) and tensor.untyped_storage()._cdata not in self._made:
                self._overwritten.append((_pinned_down(tensor), _host(tensor).clone()))
        with draws.taken_back():
            result = launch(*args, **kwargs)
        given = {id(leaf) for leaf in tree_leaves((args, kwargs))}
        results = [
            _pinned_down(leaf) if isinstance(leaf, torch.Tensor) and id(leaf) not in given else None
            for leaf in tree_leaves(result)
        ]
        self._made |= {made.untyped_storage()._cdata: made for made in results if made is not None}
        args, kwargs = tree_map_only(torch.Tensor, _as_captured, (args, kwargs))
        self._steps.append(_Step(launch, args, kwargs, results))
        return result

    def spoil(self) -> RuntimeError:
        """The error for something that a capture does not allow. The capture then fails too."""
        self._is_spoilt = True
        return torch.AcceleratorError("CUDA error: operation not permitted when stream is capturing")

    def end(self) -> None:
        _thread.recording = None
        with torch._C.DisableTorchFunction(), torch.inference_mode():
            while self._overwritten:
                tensor, values = self._overwritten.pop()
                _host(tensor).copy_(values)
            while self._made:
                _host(self._made.popitem()[1]).untyped_storage().fill_(0xFF)  # type: ignore[attr-defined]
        if self._is_spoilt:
            raise torch.AcceleratorError("CUDA error: operation failed due to a previous error during capture")

    def replay(self) -> None:
        __tracebackhide__ = True
        with torch._C.DisableTorchFunction(), torch.inference_mode(), torch.autocast("cpu", enabled=False):
            for launch, args, kwargs, results in self._steps:
                for result, again in zip(results, tree_leaves(launch(*args, **kwargs)), strict=True):
                    if result is not None:
                        _host(result).copy_(_host(again))


def _host(tensor: torch.Tensor) -> torch.Tensor:
    return to_host(tensor) if on_device(tensor) else memory.alias(tensor, tensor.untyped_storage())


def _pinned_down(tensor: torch.Tensor) -> torch.Tensor:
    return memory.same_bytes(tensor) if on_device(tensor) else _host(tensor)


def _as_captured(tensor: torch.Tensor) -> torch.Tensor:
    """A kernel gets the address of device or pinned memory, and the value of any other host tensor."""
    return _pinned_down(tensor) if on_device(tensor) or memory.is_pinned(tensor) else _host(tensor).clone()
