"""CatFrames: its state, partial resets and offline stacks."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
import torchrl.envs
from tensordict import TensorDictBase
from tensordict.utils import NestedKey, expand_as_right, unravel_key
from torch import Tensor
from torch.nn.parameter import is_lazy

from torchrl_devicefix.envs.transforms import frame_history, lazy_buffers
from torchrl_devicefix.envs.transforms.frame_history import History
from torchrl_devicefix.envs.transforms.frame_sampler import SampledCatFrames
from torchrl_devicefix.envs.transforms.frame_tape import SlidingCatFrames
from torchrl_devicefix.envs.transforms.rollback import Transform
from torchrl_devicefix.swap import Fix, Upstream, changed_results, fix, shared

STATE = Fix(
    "catframes.state",
    "CatFrames cannot be saved, loaded or deep-copied before its first reset, and its clones share its frames.",
    remedy="It saves, loads and copies at any time, and a clone has its own frames.",
)
PARTIAL_RESET = Fix(
    "catframes.partial_reset",
    "A partial reset fails with more than one batch dimension.",
    remedy="It works with any number of them.",
)
OFFLINE = Fix(
    "catframes.offline",
    "Offline stacks of a nested ('next', ...) key differ from the env's.",
    remedy="They are equal.",
)


@shared(**lazy_buffers.moves_and_copies(STATE))
class _SavedCatFrames(torchrl.envs.CatFrames):
    @fix(STATE)
    def _save_to_state_dict(self, upstream: Upstream, destination: Any, prefix: str, keep_vars: bool) -> None:
        frame_history.save(self, upstream, _history(self), destination, prefix, keep_vars)

    @fix(STATE)
    def _load_from_state_dict(self, upstream: Upstream, *args: Any) -> None:
        frame_history.load(self, upstream, _history(self), *args)

    @fix(STATE)
    def _reset(self, upstream: Upstream, tensordict: TensorDictBase, tensordict_reset: TensorDictBase) -> Any:
        return frame_history.reset(self, upstream, _history(self), tensordict, tensordict_reset)

    @fix(STATE)
    def clone(self, upstream: Upstream) -> Any:
        return frame_history.clone(self, upstream, _history(self))


class _StackingCatFrames(torchrl.envs.CatFrames):
    @fix(PARTIAL_RESET)
    def _call(self, upstream: Upstream, next_tensordict: TensorDictBase, _reset: Tensor | None = None) -> Any:
        if _reset is None or _reset.ndim < 2 or self.future or self.mask_key is not None or _reset.all():
            return upstream(next_tensordict, _reset)
        for in_key, out_key in zip(self.in_keys, self.out_keys, strict=True):
            next_tensordict.set(out_key, _restart(self, in_key, next_tensordict.get(in_key), _reset))
        return next_tensordict

    @fix(OFFLINE)
    def unfolding(self, upstream: Upstream, tensordict: TensorDictBase) -> TensorDictBase:
        outputs = dict(zip(self.in_keys, self.out_keys, strict=True))
        ours = [key for key in outputs if not self.future and _is_mispaired(key, outputs, tensordict, self.dim)]
        if not ours:
            return upstream(tensordict)
        changed_results(OFFLINE)
        rest = [key for key in outputs if key not in ours]
        twin: Any = object.__new__(type(self))  # sampling threads share `self`
        vars(twin).update(vars(self), _in_keys=rest, _out_keys=[outputs[key] for key in rest])
        result = twin.unfolding(tensordict)
        for key in ours:  # as in the env, the next stack is this one moved on by a frame
            stack, frame = result.get(outputs[unravel_key(key[1:])]), result.get(key)
            width = frame.shape[self.dim]
            result.set(outputs[key], torch.cat([stack.narrow(self.dim, width, (self.N - 1) * width), frame], self.dim))
        return result


class CatFrames(_SavedCatFrames, _StackingCatFrames, SampledCatFrames, SlidingCatFrames, Transform):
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


def _is_mispaired(key: Any, keys: Collection[NestedKey], data: TensorDictBase, dim: int) -> bool:
    """Whether this is a ("next", ...) key whose root key is stacked too, and which upstream gets wrong.

    Upstream finds the root key only if it is a string, and allows nothing, such as agents, between time and ``dim``.
    """
    if not isinstance(key, tuple) or key[0] != "next" or unravel_key(key[1:]) not in keys:
        return False
    frame = data.get(key, None)
    return frame is not None and (len(key) > 2 or frame.ndim + dim > data.ndim)
