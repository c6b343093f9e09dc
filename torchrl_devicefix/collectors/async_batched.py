"""An AsyncBatchedCollector finds out for itself where its policy and its envs are."""

from __future__ import annotations

from typing import Any

from torchrl import collectors as stock

from torchrl_devicefix.collectors.weight_targets import BaseCollectorWeightTargets
from torchrl_devicefix.collectors.weights import BaseCollectorWeights
from torchrl_devicefix.devices.backends import is_accelerator
from torchrl_devicefix.devices.location import spec_devices, weights_device
from torchrl_devicefix.swap import Fix, adds

FIX = Fix(
    "collectors.async_batched",
    "AsyncBatchedCollector mixes devices unless it is told where both the policy and the envs are.",
    remedy="It finds both.",
)


def _pool(collector: Any) -> Any:
    try:
        return vars(collector)["_env_pool"]
    except KeyError:
        raise AttributeError("_env_pool") from None


def _take_pool(collector: Any, pool: Any) -> None:
    """The only moment between building the envs and starting the threads that step them."""
    vars(collector)["_env_pool"] = pool
    if pool is None:
        return
    server, env_devices = collector._server, spec_devices(pool)
    policy_device = getattr(server, "policy_device", None) or weights_device(getattr(server, "model", None))
    if len(env_devices) != 1 or policy_device is None or not any(map(is_accelerator, (policy_device, *env_devices))):
        return
    server.policy_device = policy_device
    if collector._env_device is None and env_devices != {policy_device}:
        collector._env_device = env_devices.pop()


class AsyncBatchedCollector(stock.AsyncBatchedCollector, BaseCollectorWeights, BaseCollectorWeightTargets):
    """A ``torchrl.collectors.AsyncBatchedCollector`` whose policy and envs may be apart with no device arguments."""

    _env_pool = adds(FIX)(property(_pool, _take_pool))  # type: ignore[type-var]
