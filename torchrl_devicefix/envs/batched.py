"""Serial and parallel envs whose workers are on another device than they are."""

from __future__ import annotations

from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.envs import batched_envs

from torchrl_devicefix.devices.backends import CPU, is_accelerator, torchrl_waits_for
from torchrl_devicefix.envs.rollouts import EnvRollouts
from torchrl_devicefix.swap import Fix, Upstream, fix

FIX = Fix(
    "envs.batched",
    "A batched env hands workers data that is on another device, or still in flight.",
    remedy="Each worker gets its data on its own device, after the copy has ended.",
)


class BatchedEnvBase(batched_envs.BatchedEnvBase, EnvRollouts):
    @fix(FIX)
    def non_blocking(self, upstream: Upstream) -> bool:
        if not upstream():
            return False
        accelerators = [device for device in _devices_in_use(self) if is_accelerator(device)]
        # These are the only copies that upstream waits for.
        return not accelerators or (bool(self._use_buffers) and all(map(torchrl_waits_for, accelerators)))


class SerialEnv(batched_envs.SerialEnv, BatchedEnvBase):
    """A ``SerialEnv`` that hands each worker its data on the worker's own device."""

    @fix(FIX)
    def _step(self, upstream: Upstream, tensordict: TensorDictBase) -> TensorDictBase:
        return upstream(_for_serial_workers(self, tensordict))

    @fix(FIX)
    def _reset(self, upstream: Upstream, tensordict: TensorDictBase | None, **kwargs: Any) -> TensorDictBase:
        return upstream(_for_serial_workers(self, tensordict), **kwargs)


class ParallelEnv(batched_envs.ParallelEnv, BatchedEnvBase):
    """A ``ParallelEnv`` that hands each worker its data on the worker's own device."""

    @fix(FIX)
    def _step_no_buffers(self, upstream: Upstream, tensordict: TensorDictBase) -> TensorDictBase:
        return upstream(_for_workers(self, tensordict))

    @fix(FIX)
    def _reset_no_buffers(self, upstream: Upstream, tensordict: TensorDictBase | None, *args: Any) -> TensorDictBase:
        return upstream(_for_workers(self, tensordict), *args)


def _metadata(env: Any) -> list[Any]:
    """One entry for each worker, or a single one if all are alike. Empty until the workers have reported."""
    metadata = vars(env).get("meta_data", [])
    return metadata if isinstance(metadata, list) else [metadata]


def _devices_in_use(env: Any) -> set[torch.device]:
    devices = {device for metadata in _metadata(env) for device in metadata.device_map.values()}
    devices.update(worker.device for worker in vars(env).get("_envs", ()))
    return (devices | {env._device}) - {None}


def _for_serial_workers(env: Any, data: TensorDictBase | None) -> TensorDictBase | None:
    """Upstream moves the data itself for workers that have a device."""
    if env._device is None or (not env.is_closed and all(worker.device is not None for worker in env._envs)):
        return data
    return _for_workers(env, data)


def _for_workers(env: Any, data: TensorDictBase | None) -> TensorDictBase | None:
    if data is None or env._device is None or _devices_in_use(env) == {env._device}:
        return data
    homes = {key: device for metadata in _metadata(env) for key, device in metadata.device_map.items()}
    if len(devices := set(homes.values())) == 1:
        return data.to(devices.pop(), non_blocking=False)
    return data.named_apply(lambda key, value: value.to(homes.get(key, CPU)), nested_keys=True, device=None)
