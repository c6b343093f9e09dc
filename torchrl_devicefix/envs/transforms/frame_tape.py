"""The fast path of CatFrames: the buffer slides along a longer tensor instead of being rolled.

The buffer stays the same tensor object and always holds what stock's would, so everything that reads or writes it
works as before, with the swap on or off. A step copies one frame in and the stack out.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch
import torchrl.envs
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from torchrl_devicefix.devices.backends import is_being_captured
from torchrl_devicefix.envs.stepping.transitions import put
from torchrl_devicefix.swap import Fix, StandIn, Upstream, fix

FIX = Fix(
    "catframes.fast",
    "Every step copies the whole stack three times.",
    remedy="A step writes one frame and copies the stack once, with the same results.",
)


def _has_rare_options(transform: Any) -> str | None:
    return "a CatFrames has future or mask_key" if transform.future or transform.mask_key is not None else None


def _has_rare_keys(in_keys: list[Any], out_keys: list[Any]) -> bool:
    chained = len(in_keys) > 1 and any(key in out_keys[:position] for position, key in enumerate(in_keys))
    return (chained or len(in_keys) != len(out_keys)) and not _CALL.decline("a CatFrames reads a key that it writes")


_CALL = StandIn(FIX, torchrl.envs.CatFrames, wraps=("_call",), unless=_has_rare_options)


class _Tape:
    """The memory behind one buffer, with a view for each place that the stack can take."""

    def __init__(self, buffer: Tensor, length: int, dim: int) -> None:
        self.layout = (length, dim)
        width = buffer.shape[dim] // length
        shape = list(buffer.shape)
        shape[dim] = (2 * length - 1) * width  # the shortest on which rewinding copies no frame onto another
        with torch.inference_mode(buffer.is_inference()):
            self.memory = memory = buffer.new_empty(shape)
            self.stacks = [memory.narrow(dim, place * width, length * width) for place in range(length)]
            self.newest = [stack.narrow(dim, (length - 1) * width, width) for stack in self.stacks]
            self.older_at_start = self.stacks[0].narrow(dim, 0, (length - 1) * width)
            self.newer_at_end = self.stacks[-1].narrow(dim, width, (length - 1) * width)
            self.stacks[0].copy_(buffer)
        self.addresses = [stack.data_ptr() for stack in self.stacks]
        self.frame_shape = self.newest[0].shape
        self.width = width
        # On the CPU, narrow_copy moves the rows of a batch with memcpy, which a strided clone does not.
        self.by_rows = buffer.is_cpu and not self.stacks[0].is_contiguous()
        self.place = 0
        buffer.data = self.stacks[0]

    def push(self, buffer: Tensor, frame: Tensor) -> Tensor:
        """Append a frame to the buffer and return a copy of the stack."""
        place = self.place + 1
        if place == len(self.stacks):
            self.older_at_start.copy_(self.newer_at_end)
            place = 0
        self.newest[place].copy_(frame)
        self.place = place
        buffer.data = stack = self.stacks[place]
        if self.by_rows:
            length, dim = self.layout
            return self.memory.narrow_copy(dim, place * self.width, length * self.width)
        return stack.clone(memory_format=torch.contiguous_format)


# By the id of the buffer. Nothing of ours is kept on the transform, whose pickles must load without the plugin.
_tapes: dict[int, _Tape] = {}
_watched: dict[int, weakref.ref[Tensor]] = {}
# A graph holds the address of these, so they never move again.
_captured: set[int] = set()


def _tape_for(buffer: Any, frame: Any, length: int, dim: int) -> _Tape | None:
    """The tape that takes this frame, or ``None`` if the step is upstream's to do."""
    if type(buffer) is not Tensor or type(frame) is not Tensor or frame.requires_grad or buffer.requires_grad:
        return None
    if (key := id(buffer)) in _captured:
        return None
    tape = _tapes.get(key)
    if tape is None or tape.addresses[tape.place] != buffer.data_ptr() or tape.layout != (length, dim):
        if buffer.is_meta or buffer.ndim < -dim or buffer.shape[dim] % length:
            return None
        tape = _tapes[key] = _Tape(buffer, length, dim)
        _watch(buffer)
    return tape if frame.shape == tape.frame_shape else None


def _slide_one_on_the_host(transform: Any, data: Any) -> bool:
    """The usual step, of one flat key, where no graph can be recording. Returns whether this was one."""
    in_keys, out_keys = transform.in_keys, transform.out_keys
    if type(data) is not TensorDict or not len(in_keys) == len(out_keys) == 1 or type(out_keys[0]) is not str:
        return False
    buffer, frame = transform._buffers.get(f"_cat_buffers_{in_keys[0]}"), data._tensordict.get(in_keys[0])
    if buffer is None or not buffer.is_cpu or (tape := _tape_for(buffer, frame, transform.N, transform.dim)) is None:
        return False
    put(data, out_keys[0], tape.push(buffer, frame))
    return True


def _watch(buffer: Tensor) -> None:
    key = id(buffer)
    _watched[key] = weakref.ref(buffer, lambda _: _forget(key))


def _stop_if_captured(transform: Any) -> None:
    for buffer in transform._buffers.values():
        if buffer is not None and is_being_captured(buffer):
            _tapes.pop(id(buffer), None)
            _captured.add(id(buffer))
            _watch(buffer)


def _forget(key: int) -> None:
    _captured.discard(key)
    _tapes.pop(key, None)
    _watched.pop(key, None)


def _take_off_tapes(transform: Any) -> None:
    """Give each buffer memory of its own size again."""
    for buffer in transform._buffers.values():
        if id(buffer) in _tapes:
            _forget(id(buffer))
            with torch.inference_mode(buffer.is_inference()):
                buffer.data = buffer.detach().clone(memory_format=torch.contiguous_format)


class SlidingCatFrames(torchrl.envs.CatFrames):
    @fix(FIX)
    def _call(self, upstream: Upstream, next_tensordict: TensorDictBase, _reset: Tensor | None = None) -> Any:
        may_slide = _reset is None and _CALL.holds(self)
        if may_slide and _slide_one_on_the_host(self, next_tensordict):
            return next_tensordict
        if not torch.compiler.is_compiling():
            _stop_if_captured(self)
        if not may_slide or _has_rare_keys(self.in_keys, self.out_keys):
            return upstream(next_tensordict, _reset)
        pushes = []
        for key in self.in_keys:
            buffer, frame = self._buffers.get(f"_cat_buffers_{key}"), next_tensordict.get(key)
            if (tape := _tape_for(buffer, frame, self.N, self.dim)) is None:
                _take_off_tapes(self)
                return upstream(next_tensordict)
            pushes.append((tape, buffer, frame))
        for key, (tape, buffer, frame) in zip(self.out_keys, pushes, strict=True):
            next_tensordict.set(key, tape.push(buffer, frame))
        return next_tensordict

    @fix(FIX)
    def _save_to_state_dict(self, upstream: Upstream, destination: Any, prefix: str, keep_vars: bool) -> None:
        upstream(destination, prefix, keep_vars)
        for name, buffer in self._buffers.items():
            if id(buffer) in _watched and not keep_vars:  # torch.save would write the whole tape
                destination[prefix + name] = buffer.clone(memory_format=torch.contiguous_format)

    @fix(FIX)
    def __getstate__(self, upstream: Upstream) -> dict[str, Any]:
        _take_off_tapes(self)
        return upstream()
