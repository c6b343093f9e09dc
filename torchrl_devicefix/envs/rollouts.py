"""``rollout(auto_cast_to_device=True)`` with the policy and the env on different devices."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.envs import EnvBase, common

from torchrl_devicefix.devices.backends import CPU, is_accelerator, torchrl_waits_for, wait_for
from torchrl_devicefix.devices.location import spec_devices
from torchrl_devicefix.swap import Fix, Upstream, fix, fix_function

FIX = Fix(
    "envs.rollout",
    "A rollout with the policy on another device waits only for CUDA and MPS, and leaves its data there.",
    remedy="Data reaches the policy and the env on any accelerator, and is waited for.",
)


@fix_function(FIX, "_get_sync_func", common)
def _get_sync_func(
    upstream: Upstream, policy_device: torch.device | None, env_device: torch.device | None
) -> Callable[[], None]:
    accelerators = {device for device in (policy_device, env_device) if is_accelerator(device)}
    if all(map(torchrl_waits_for, accelerators)):
        return upstream(policy_device, env_device)
    return functools.partial(_wait_for_all, set() if policy_device == env_device else accelerators)


def _wait_for_all(devices: set[torch.device | None]) -> None:
    for device in devices:
        wait_for(device)


class EnvRollouts(EnvBase):
    @fix(FIX)
    def _rollout_stop_early(self, upstream: Upstream, **options: Any) -> list[TensorDictBase]:
        return upstream(**_with_env_device(self, options))

    @fix(FIX)
    def _rollout_nonstop(self, upstream: Upstream, **options: Any) -> list[TensorDictBase]:
        return upstream(**_with_env_device(self, options))


def _with_env_device(env: EnvBase, options: dict[str, Any]) -> dict[str, Any]:
    """Upstream never brings the data back from the policy's device to an env that has no ``device``."""
    if options["env_device"] is None and is_accelerator(options["policy_device"]) and spec_devices(env) == {CPU}:
        return {**options, "env_device": CPU}
    return options
