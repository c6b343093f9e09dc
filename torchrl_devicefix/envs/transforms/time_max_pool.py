"""TimeMaxPool: its state."""

from __future__ import annotations

from typing import Any

import torchrl.envs
from tensordict import TensorDictBase

from torchrl_devicefix.envs.transforms import frame_history, lazy_buffers
from torchrl_devicefix.envs.transforms.frame_history import History
from torchrl_devicefix.envs.transforms.rollback import Transform
from torchrl_devicefix.swap import Upstream, adds, fix


class TimeMaxPool(torchrl.envs.TimeMaxPool, Transform):
    """``torchrl.envs.TimeMaxPool`` that saves, loads and copies at any time."""

    _apply = fix("transforms.time_max_pool")(lazy_buffers.apply)
    __deepcopy__ = adds("transforms.time_max_pool")(lazy_buffers.deepcopy)
    __getstate__ = fix("transforms.time_max_pool")(lazy_buffers.getstate)
    __setstate__ = fix("transforms.time_max_pool")(lazy_buffers.setstate)

    @fix("transforms.time_max_pool")
    def _save_to_state_dict(self, upstream: Upstream, destination: Any, prefix: str, keep_vars: bool) -> None:
        frame_history.save(self, upstream, _history(self), destination, prefix, keep_vars)

    @fix("transforms.time_max_pool")
    def _load_from_state_dict(self, upstream: Upstream, *args: Any) -> None:
        frame_history.load(self, upstream, _history(self), *args)

    @fix("transforms.time_max_pool")
    def _reset(self, upstream: Upstream, tensordict: TensorDictBase, tensordict_reset: TensorDictBase) -> Any:
        return frame_history.reset(self, upstream, _history(self), tensordict, tensordict_reset)

    @fix("transforms.time_max_pool")
    def clone(self, upstream: Upstream) -> Any:
        return frame_history.clone(self, upstream, _history(self))


def _history(transform: Any) -> History:
    return History({transform._buffer_name(key): key for key in transform.in_keys}, transform.buffer_size, None)
