"""Envs, specs and storages name their device as their tensors do: ``xpu:0``, and not ``xpu``.

torchrl compares the two to tell whether ``.to(device)`` will copy. Where they differ only by the index it does not,
and a ParallelEnv hands out its shared buffer, which the next step overwrites.
"""

from __future__ import annotations

from typing import Any

import torch
from torchrl import _utils
from torchrl.data import tensor_specs
from torchrl.data.replay_buffers.storages import tensor as tensor_storages
from torchrl.data.replay_buffers.writers import round_robin
from torchrl.envs import batched_envs, common
from torchrl.envs.transforms import _device

from torchrl_devicefix.devices.backends import is_accelerator
from torchrl_devicefix.swap import Fix, Upstream, fix_function

FIX = Fix(
    "envs.device_index",
    "On an accelerator other than CUDA or MPS that is named without an index, ParallelEnv overwrites its results.",
    remedy="Envs, specs and storages give every accelerator its index.",
)
_HOLDERS = (_utils, tensor_specs, tensor_storages, round_robin, batched_envs, common, _device)


@fix_function(FIX, "_make_ordinal_device", *_HOLDERS)
def _make_ordinal_device(upstream: Upstream, device: torch.device | None) -> torch.device | None:
    device = upstream(device)
    if device is None or device.index is not None or not is_accelerator(device):
        return device
    module: Any = getattr(torch, device.type, None)
    if not hasattr(module, "current_device") or not module.is_available():
        return device
    return torch.device(device.type, module.current_device())
