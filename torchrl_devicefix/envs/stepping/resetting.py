"""The bookkeeping after an env with no batch size has been reset at the end of an episode."""

from __future__ import annotations

from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor
from torchrl.data import Categorical
from torchrl.envs import EnvBase, common

from torchrl_devicefix.devices.backends import CPU
from torchrl_devicefix.envs.stepping.adapter import Adapter
from torchrl_devicefix.envs.stepping.stepper import HOST
from torchrl_devicefix.envs.stepping.transitions import is_open
from torchrl_devicefix.swap import Fix, StandIn, Upstream, fix_function

_TENSORS = {Tensor}


def install(fix: Fix, adapter: Adapter[Any]) -> None:
    also = (StandIn(fix, common, "_update_during_reset"), StandIn(fix, Categorical, "zero"))
    gate = StandIn(fix, EnvBase, "_complete_done", "_reset_check_done", wraps=("_reset_proc_data",), also=also)

    @fix_function(fix, "_reset_proc_data", EnvBase)
    def _reset_proc_data(env: Any, upstream: Upstream, tensordict: Any, fresh: Any) -> Any:
        stepper = None if tensordict is None else adapter.stepper_for(env, gate)
        if stepper is None or stepper.shape or stepper.device not in HOST or not _is_a_whole_reset(tensordict, fresh):
            return upstream(tensordict, fresh)
        specs, entries = env.full_done_spec._specs, fresh._tensordict
        if not entries.keys().isdisjoint(specs) or not all(map(_is_a_host_flag, specs.values())):
            return upstream(tensordict, fresh)
        for key in specs:
            entries[key] = torch.zeros(1, dtype=torch.bool, device="cpu")
        del tensordict._tensordict["_reset"]
        tensordict._tensordict.update(entries)
        return tensordict


def _is_a_whole_reset(tensordict: Any, fresh: Any) -> bool:
    for data in (tensordict, fresh):
        if type(data) is not TensorDict or data._batch_size or data._device not in HOST or not is_open(data):
            return False
    mask, entries = tensordict._tensordict.get("_reset"), fresh._tensordict
    return (
        tensordict._device in (None, fresh._device)
        and set(map(type, entries.values())) == _TENSORS
        and "_reset" not in entries
        and type(mask) is Tensor
        and mask.is_cpu
        and mask.tolist() == [True]
    )


def _is_a_host_flag(spec: Any) -> bool:
    return type(spec) is Categorical and spec.dtype is torch.bool and spec.shape == (1,) and spec.device == CPU
