"""Overrides shared by the transforms whose buffers start out as ``UninitializedBuffer``.

In a state dict such a buffer is a plain tensor of shape ``(0,)``. Every checkpoint format can hold that,
``weights_only`` loads it, and stock torchrl accepts it for a buffer that is still uninitialised.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from torchrl_devicefix.swap import Fix, Upstream, adds, fix

_PLACES = "_lazy_buffer_places_v1"


def lazy_like(tensor: Tensor) -> Any:
    return nn.UninitializedBuffer(device=tensor.device, dtype=tensor.dtype)  # type: ignore[call-arg]


def holds_nothing(saved: Tensor) -> bool:
    """Whether an entry of a state dict stands for an uninitialised buffer."""
    return is_lazy(saved) or saved.shape == (0,)


def save(transform: Any, upstream: Upstream, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
    upstream(destination, prefix, True)  # detach() raises on a lazy buffer
    for name in (*transform._parameters, *transform._buffers):
        if (tensor := destination.get(prefix + name)) is None:
            continue
        if is_lazy(tensor):
            destination[prefix + name] = _stand_in(tensor)
        elif not keep_vars:
            destination[prefix + name] = tensor.detach()


def moves_and_copies(name: Fix) -> dict[str, Any]:
    """The overrides that all these transforms have, for ``shared``."""
    return {
        "_apply": fix(name)(_apply),
        "__deepcopy__": adds(name)(_deepcopy),
        "__getstate__": fix(name)(_getstate),
        "__setstate__": fix(name)(_setstate),
    }


def _apply(transform: Any, upstream: Upstream, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
    """``to_empty`` and ``share_memory`` call functions that a lazy buffer refuses."""

    def move(tensor: Tensor) -> Tensor:
        try:
            return fn(tensor)
        except TypeError:
            if tensor.dtype != torch.float64:
                raise
            return fn(tensor.float())  # the device has no float64, so the data that this meets there has none either

    def convert(tensor: Tensor) -> Tensor:
        if not isinstance(tensor, nn.UninitializedBuffer):
            return move(tensor)
        moved = move(_stand_in(tensor))
        return tensor if (moved.device, moved.dtype) == (tensor.device, tensor.dtype) else lazy_like(moved)

    return upstream(convert, *args, **kwargs)


def _deepcopy(transform: Any, memo: dict[int, Any]) -> Any:
    for buffer in _lazy_buffers(transform).values():
        memo.setdefault(id(buffer), lazy_like(buffer))
    return copy._reconstruct(transform, memo, *transform.__reduce_ex__(4))  # type: ignore[attr-defined]


def _getstate(transform: Any, upstream: Upstream) -> dict[str, Any]:
    """A pickled lazy buffer forgets its device and dtype, so an empty tensor carries them."""
    state = upstream()
    if lazy := _lazy_buffers(transform):
        state[_PLACES] = {name: _stand_in(buffer) for name, buffer in lazy.items()}
    return state


def _setstate(transform: Any, upstream: Upstream, state: dict[str, Any]) -> None:
    places = state.pop(_PLACES, {})
    upstream(state)
    for name, buffer in _lazy_buffers(transform).items():
        place = places.get(name, buffer)
        if (place.device, place.dtype) != (buffer.device, buffer.dtype):
            transform._buffers[name] = lazy_like(place)


def _lazy_buffers(transform: Any) -> dict[str, Tensor]:
    return {name: buffer for name, buffer in transform._buffers.items() if is_lazy(buffer)}


def _stand_in(lazy: Tensor) -> Tensor:
    # A view, because a back end that rounds an empty allocation up writes a file that torch.load refuses.
    return torch.zeros(1, device=lazy.device, dtype=lazy.dtype)[:0]
