"""CatFrames: its state, partial resets and offline stacks."""

from __future__ import annotations

from typing import Any

import torch
import torchrl.envs
from tensordict import TensorDictBase
from tensordict.utils import NestedKey, expand_as_right, unravel_key
from torch import Tensor
from torch.nn.parameter import is_lazy

from torchrl_devicefix.envs.transforms import frame_history, lazy_buffers
from torchrl_devicefix.envs.transforms.frame_history import History
from torchrl_devicefix.envs.transforms.frame_tape import SlidingCatFrames
from torchrl_devicefix.envs.transforms.rollback import Transform
from torchrl_devicefix.swap import Upstream, adds, fix


class _SavedCatFrames(torchrl.envs.CatFrames):
    _apply = fix("catframes.state")(lazy_buffers.apply)
    __deepcopy__ = adds("catframes.state")(lazy_buffers.deepcopy)
    __getstate__ = fix("catframes.state")(lazy_buffers.getstate)
    __setstate__ = fix("catframes.state")(lazy_buffers.setstate)

    @fix("catframes.state")
    def _save_to_state_dict(self, upstream: Upstream, destination: Any, prefix: str, keep_vars: bool) -> None:
        frame_history.save(self, upstream, _history(self), destination, prefix, keep_vars)

    @fix("catframes.state")
    def _load_from_state_dict(self, upstream: Upstream, *args: Any) -> None:
        frame_history.load(self, upstream, _history(self), *args)

    @fix("catframes.state")
    def _reset(self, upstream: Upstream, tensordict: TensorDictBase, tensordict_reset: TensorDictBase) -> Any:
        return frame_history.reset(self, upstream, _history(self), tensordict, tensordict_reset)

    @fix("catframes.state")
    def clone(self, upstream: Upstream) -> Any:
        return frame_history.clone(self, upstream, _history(self))


class _StackingCatFrames(torchrl.envs.CatFrames):
    @fix("catframes.partial_reset")
    def _call(self, upstream: Upstream, next_tensordict: TensorDictBase, _reset: Tensor | None = None) -> Any:
        if _reset is None or _reset.ndim < 2 or self.future or self.mask_key is not None or _reset.all():
            return upstream(next_tensordict, _reset)
        for in_key, out_key in zip(self.in_keys, self.out_keys, strict=True):
            next_tensordict.set(out_key, _restart(self, in_key, next_tensordict.get(in_key), _reset))
        return next_tensordict

    @fix("catframes.offline")
    def unfolding(self, upstream: Upstream, tensordict: TensorDictBase) -> TensorDictBase:
        # Upstream pairs ("next", key) with its root key only if that is a string, so it is given strings.
        if not any(_is_next(key) and len(key) > 2 and key[1:] in self.in_keys for key in self.in_keys):
            return upstream(tensordict)
        names = {root: f"_stacked_{number}" for number, root in enumerate(map(_root, self.in_keys + self.out_keys))}

        def flat(key: Any) -> NestedKey:
            return ("next", names[_root(key)]) if _is_next(key) else names[key]

        twin: Any = object.__new__(type(self))  # sampling threads share `self`
        vars(twin).update(vars(self), _in_keys=[*map(flat, self.in_keys)], _out_keys=[*map(flat, self.out_keys)])
        inputs = tensordict.select(("next", self.done_key), strict=False).copy()
        for key in self.in_keys:
            inputs.set(flat(key), tensordict[key])
        outputs = twin.unfolding(inputs)
        result = tensordict if outputs is inputs else tensordict.copy()
        for key in self.out_keys:
            result.set(key, outputs.get(flat(key)))
        if self.mask_key is not None:
            result.set(self.mask_key, outputs.get(self.mask_key))
        return result


class CatFrames(_SavedCatFrames, _StackingCatFrames, SlidingCatFrames, Transform):
    """``torchrl.envs.CatFrames`` that saves, loads and copies at any time, and stacks faster."""


def _history(transform: Any) -> History:
    return History({f"_cat_buffers_{key}": key for key in transform.in_keys}, transform.N, transform.dim)


def _restart(transform: Any, key: NestedKey, frame: Tensor, mask: Tensor) -> Tensor:
    """Begin a new stack where ``mask`` is set, and return a copy of all the stacks."""
    name = f"_cat_buffers_{key}"
    buffer = getattr(transform, name)
    if is_lazy(buffer):
        buffer = transform._make_missing_buffer(frame, name)
    padding = frame if transform.padding == "same" else torch.full_like(frame, transform.padding_value)
    restarted = torch.cat([padding] * (transform.N - 1) + [frame], transform.dim)
    buffer.copy_(torch.where(expand_as_right(mask, buffer), restarted, buffer))
    return buffer.clone(memory_format=torch.contiguous_format)


def _is_next(key: NestedKey) -> bool:
    return isinstance(key, tuple) and key[0] == "next"


def _root(key: Any) -> NestedKey:
    return unravel_key(key[1:]) if _is_next(key) else key
