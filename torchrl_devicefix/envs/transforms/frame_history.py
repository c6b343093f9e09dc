"""Saving, loading and cloning for the transforms that keep an episode's last frames: CatFrames and TimeMaxPool."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.utils import NestedKey
from torch import Tensor
from torch.nn.parameter import is_lazy
from torchrl.envs import CatFrames

from torchrl_devicefix.devices.backends import CPU
from torchrl_devicefix.envs.transforms import lazy_buffers
from torchrl_devicefix.envs.transforms.lazy_buffers import holds_nothing, lazy_like
from torchrl_devicefix.state import envelope
from torchrl_devicefix.state.parent_env import building_parent, env_of, input_spec
from torchrl_devicefix.swap import Upstream, changed_results

# A shape alone cannot tell 3 frames of 4 values from 4 frames of 3, or a batch dimension from a frame's.
# The state dict's `_metadata`, which stock ignores, says it.
_NOTE = "frame_history"

Shape = tuple[int, ...]


@dataclass(frozen=True)
class History:
    """Where a transform keeps its frames.

    Attributes:
        keys: The input key of each buffer, by the buffer's name.
        length: How many frames a buffer holds.
        dim: The negative dimension along which they are concatenated. ``None`` if they are stacked in front.
    """

    keys: Mapping[str, NestedKey]
    length: int
    dim: int | None

    def input_shape(self, buffer: Tensor) -> Shape | None:
        """The shape of the inputs that filled a buffer. ``None`` if it cannot hold ``length`` of any."""
        shape = list(buffer.shape)
        if self.dim is None:
            return tuple(shape[1:]) if shape[:1] == [self.length] else None
        if len(shape) < -self.dim or shape[self.dim] % self.length:
            return None
        shape[self.dim] //= self.length
        return tuple(shape)

    def frame_shape(self, input_shape: Shape, batch_dims: int | None) -> Shape:
        """Without ``batch_dims``, only the dimensions that certainly belong to a frame."""
        frame_dims = 1 if batch_dims is None else len(input_shape) - batch_dims
        frame_dims = max(frame_dims, -(self.dim or 0))
        return input_shape[max(len(input_shape) - frame_dims, 0) :]


class _MisfitError(ValueError):
    """Saved frames that no batch size explains."""


def save(transform: Any, upstream: Upstream, history: History, destination: Any, prefix: str, keep_vars: bool) -> None:
    lazy_buffers.save(transform, upstream, destination, prefix, keep_vars)
    if not keep_vars:
        for name in history.keys:
            # Sent through a pipe, the buffer itself would move to shared memory and stay tied to the receiver.
            if (frames := destination[prefix + name]).numel():
                destination[prefix + name] = frames.clone(memory_format=torch.contiguous_format)
    if (metadata := getattr(destination, "_metadata", {}).get(prefix[:-1])) is not None:
        metadata[_NOTE] = envelope.stamp(length=history.length, batch_dims=_batch_dims(transform))


def load(
    transform: Any,
    upstream: Upstream,
    history: History,
    state: dict[str, Any],
    prefix: str,
    metadata: dict[str, Any],
    strict: bool,
    missing: list[str],
    unexpected: list[str],
    errors: list[str],
) -> None:
    note = envelope.note(metadata, _NOTE)
    buffers = {}
    for name in history.keys:
        if isinstance(saved := state.get(prefix + name), Tensor):
            try:
                buffers[name] = _buffer_from(saved, note, transform, history, name)
            except _MisfitError as misfit:
                errors.append(f"size mismatch for {prefix}{name}: {misfit}")
                return
    for name, buffer in buffers.items():
        if not _takes(transform._buffers[name], buffer):
            transform._buffers[name] = buffer
    state = {**state, **{prefix + name: buffer for name, buffer in buffers.items()}}
    upstream(state, prefix, metadata, strict, missing, unexpected, errors)


def clone(transform: Any, upstream: Upstream, history: History) -> Any:
    twin = upstream()
    if building_parent():
        twin._buffers = transform._buffers
        return twin
    for name in history.keys:
        buffer = transform._buffers[name]
        twin._buffers[name] = lazy_like(buffer) if is_lazy(buffer) else buffer.detach().clone()
        if not is_lazy(buffer):
            changed_results("catframes.state" if isinstance(transform, CatFrames) else "transforms.time_max_pool")
    return twin


def reset(
    transform: Any, upstream: Upstream, history: History, tensordict: TensorDictBase, fresh: TensorDictBase
) -> TensorDictBase:
    """Bring the buffers into line with the first frames of an episode, then reset."""
    if torch.compiler.is_compiling():
        return upstream(tensordict, fresh)
    for name, key in history.keys.items():
        if not isinstance(data := fresh.get(key, None), Tensor):
            continue
        transform._buffers[name] = _fitted_to(data, fresh.ndim, transform, history, name)
        mask = None if tensordict is None else tensordict.get(transform.reset_key, None)
        if tensordict is not None and ((tensordict if mask is None else mask).device or CPU) != data.device:
            tensordict = tensordict.to(data.device)  # the mask is read from it, or made on its device
    transform._input_batch_dims = fresh.ndim
    return upstream(tensordict, fresh)


def _takes(own: Tensor, loaded: Tensor) -> bool:
    """Whether a load can write in place, so that a captured graph sees it."""
    if is_lazy(own) or is_lazy(loaded) or (own.is_inference() and not torch.is_inference_mode_enabled()):
        return False
    return (own.shape, own.dtype, own.device) == (loaded.shape, loaded.dtype, loaded.device) and not own.requires_grad


def _batch_dims(transform: Any) -> int | None:
    known = vars(transform).get("_input_batch_dims")
    if known is None and (env := env_of(transform)) is not None and env.batch_locked:
        return len(env.base_env.batch_size)
    return known


def _buffer_from(saved: Tensor, note: Mapping[str, Any], transform: Any, history: History, name: str) -> Tensor:
    """The transform's next buffer: a copy of the saved frames, or a lazy one if they are of no use to it."""
    own = transform._buffers[name]
    if holds_nothing(saved):
        return lazy_like(own)
    kind = type(transform).__name__
    saved_input = history.input_shape(saved)
    if note.get("length", history.length) != history.length:
        raise _MisfitError(f"the state holds {note['length']} frames, but this {kind} keeps {history.length}.")
    if saved_input is None:
        raise _MisfitError(f"a saved buffer of shape {tuple(saved.shape)} cannot hold {history.length} frames.")

    if not is_lazy(own):
        own_input, like = history.input_shape(own), own
    elif (spec := input_spec(transform, history.keys[name])) is not None:
        own_input, like = tuple(spec.shape), spec
    else:
        return saved.detach().to(own.device, copy=True, memory_format=torch.contiguous_format)
    if own_input is not None and saved_input != own_input:
        frame = history.frame_shape(own_input, _batch_dims(transform))
        both_known = None not in (note.get("batch_dims"), _batch_dims(transform))
        batch_dims = note["batch_dims"] if both_known else len(saved_input) - len(frame)
        if history.frame_shape(saved_input, batch_dims) != frame:
            raise _MisfitError(
                f"this {kind} keeps {history.length} frames of shape {frame}, but the saved buffer has the shape "
                f"{tuple(saved.shape)}. It was saved with another number of frames or another frame shape."
            )
        if not is_lazy(own) or env_of(transform).batch_locked:  # otherwise the batch size comes with the data
            return lazy_like(own)
    device = like.device or own.device
    return saved.detach().to(device, like.dtype, copy=True, memory_format=torch.contiguous_format)


def _fitted_to(data: Tensor, batch_dims: int, transform: Any, history: History, name: str) -> Tensor:
    buffer = transform._buffers[name]
    if is_lazy(buffer):
        return buffer
    held = history.input_shape(buffer)
    if held != data.shape:
        frame = history.frame_shape(tuple(data.shape), batch_dims)
        if held is None or history.frame_shape(held, len(held) - len(frame)) != frame:
            raise RuntimeError(
                f"{type(transform).__name__} holds a buffer of shape {tuple(buffer.shape)} for {history.keys[name]!r}, "
                f"which is not {history.length} frames of shape {frame}. "
                "Was its state saved with another number of frames or another frame shape?"
            )
        return lazy_like(data)
    read_only = buffer.is_inference() and not torch.is_inference_mode_enabled()
    return buffer.to(data.device, data.dtype, copy=read_only)
