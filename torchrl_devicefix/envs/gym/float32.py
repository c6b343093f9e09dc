"""A Gym env whose spaces are float64, as MuJoCo's are, on a device that has no such dtype."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torchrl.envs.libs import gym as stock

from torchrl_devicefix.devices.backends import CPU, is_accelerator
from torchrl_devicefix.devices.specs import follow, place
from torchrl_devicefix.swap import Fix, Upstream, fix, fix_function

FIX = Fix(
    "gym.float32",
    "A Gym env with float64 spaces, such as MuJoCo's, cannot be built on or moved to a device without float64.",
    remedy="Its specs and its data are float32 there.",
    after="torchrl.envs.libs.gym",
)


@fix_function(FIX, "_gym_to_torchrl_spec_transform", stock)
def _convert(upstream: Upstream, spec: Any, dtype: Any = None, device: Any = None, *args: Any, **kwargs: Any) -> Any:
    is_double = getattr(spec, "dtype", None) is not None and spec.dtype == np.float64
    if dtype is None and is_double and _lacks_float64(device):
        dtype = torch.float32
    return upstream(spec, dtype, device, *args, **kwargs)


class _GymWrapper(stock.GymWrapper):
    @fix(FIX)
    def to(self, upstream: Upstream, device: Any) -> Any:
        if _lacks_float64(device):
            for name in ("full_observation_spec", "full_reward_spec", "full_action_spec", "full_state_spec"):
                spec = getattr(self, name)
                if (narrowed := follow(spec, _without_float64)) is not spec:
                    setattr(self, name, narrowed)
        return upstream(device)


def _lacks_float64(device: Any) -> bool:
    if device is None or not is_accelerator(torch.device(device)):
        return False
    return place(torch.empty(0, dtype=torch.float64, device=CPU), torch.device(device)).dtype != torch.float64


def _without_float64(probe: torch.Tensor) -> torch.Tensor:
    return probe.float() if probe.dtype == torch.float64 else probe
