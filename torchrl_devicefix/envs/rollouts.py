"""``rollout(auto_cast_to_device=True)`` with the policy and the env on different devices."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.envs import EnvBase, common

from torchrl_devicefix.placement.devices import CPU, is_accelerator, wait_for
from torchrl_devicefix.placement.whereabouts import spec_devices
from torchrl_devicefix.swap import Upstream, fix, fix_function


@fix_function("envs.rollout", "_get_sync_func", common)
def _get_sync_func(
    upstream: Upstream, policy_device: torch.device | None, env_device: torch.device | None
) -> Callable[[], None]:
    accelerators = {device for device in (policy_device, env_device) if is_accelerator(device)}
    if all(device is not None and device.type in ("cuda", "mps") for device in accelerators):
        return upstream(policy_device, env_device)
    return functools.partial(_wait_for_all, set() if policy_device == env_device else accelerators)


def _wait_for_all(devices: set[torch.device | None]) -> None:
    for device in devices:
        wait_for(device)


class EnvRollouts(EnvBase):
    @fix("envs.rollout")
    def _rollout_stop_early(self, upstream: Upstream, **options: Any) -> list[TensorDictBase]:
        return upstream(**_with_env_device(self, options))

    @fix("envs.rollout")
    def _rollout_nonstop(self, upstream: Upstream, **options: Any) -> list[TensorDictBase]:
        return upstream(**_with_env_device(self, options))


def _with_env_device(env: EnvBase, options: dict[str, Any]) -> dict[str, Any]:
    """Upstream never brings the data back from the policy's device to an env that has no ``device``."""
    if options["env_device"] is None and is_accelerator(options["policy_device"]) and spec_devices(env) == {CPU}:
        return {**options, "env_device": CPU}
    return options
