"""TimeMaxPool: its state."""

from __future__ import annotations

from typing import Any

import torchrl.envs
from tensordict import TensorDictBase

from torchrl_devicefix.envs.transforms import frame_history, lazy_buffers
from torchrl_devicefix.envs.transforms.frame_history import History
from torchrl_devicefix.envs.transforms.rollback import Transform
from torchrl_devicefix.swap import Fix, Upstream, fix, shared

FIX = Fix(
    "transforms.time_max_pool",
    "TimeMaxPool cannot be saved, loaded or deep-copied before its first reset, and its clones share its frames.",
    remedy="It saves, loads and copies at any time, and a clone has its own frames.",
)


@shared(**lazy_buffers.moves_and_copies(FIX))
class TimeMaxPool(torchrl.envs.TimeMaxPool, Transform):
    """``torchrl.envs.TimeMaxPool`` that saves, loads and copies at any time."""

    @fix(FIX)
    def _save_to_state_dict(self, upstream: Upstream, destination: Any, prefix: str, keep_vars: bool) -> None:
        frame_history.save(self, upstream, _history(self), destination, prefix, keep_vars)

    @fix(FIX)
    def _load_from_state_dict(self, upstream: Upstream, *args: Any) -> None:
        frame_history.load(self, upstream, _history(self), *args)

    @fix(FIX)
    def _reset(self, upstream: Upstream, tensordict: TensorDictBase, tensordict_reset: TensorDictBase) -> Any:
        return frame_history.reset(self, upstream, _history(self), tensordict, tensordict_reset)

    @fix(FIX)
    def clone(self, upstream: Upstream) -> Any:
        return frame_history.clone(self, upstream, _history(self))


def _history(transform: Any) -> History:
    return History({transform._buffer_name(key): key for key in transform.in_keys}, transform.buffer_size, None)
