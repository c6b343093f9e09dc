"""What upstream's recorder is shown in place of its env, so that its own code can still compute the results."""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.envs import EnvBase, TransformedEnv
from torchrl.envs.utils import _make_compatible_policy

from torchrl_devicefix.placement.batched import batched_base, call_in_workers, layers
from torchrl_devicefix.placement.devices import CPU, device_of

Policy = Callable[[TensorDictBase], TensorDictBase]


def _ignore(*_args: Any, **_kwargs: Any) -> None:
    pass


def env_stand_in(env: EnvBase) -> SimpleNamespace:
    """Rolls out and dumps videos like the env, and ignores requests to close it or to change its mode."""
    return SimpleNamespace(
        rollout=lambda **kwargs: _rollout(env, **kwargs),
        transform=SimpleNamespace(dump=lambda suffix: _dump(env, suffix)),
        close=_ignore,
        eval=_ignore,
        train=_ignore,
    )


def _rollout(env: EnvBase, *, policy: Any, auto_cast_to_device: bool, **kwargs: Any) -> TensorDictBase:
    # Buffers made under inference mode could never be updated outside it.
    with torch.inference_mode(False), torch.no_grad():
        policy_device = device_of(policy)
        if policy_device is not None and (env.device is None or policy_device != env.device):
            policy = _make_compatible_policy(policy, env.observation_spec, env=env, fast_wrap=True)
            policy, kwargs["trust_policy"] = _across_devices(policy, policy_device), True
        return env.rollout(policy=policy, **kwargs)


def _across_devices(policy: Policy, policy_device: torch.device) -> Policy:
    """Take the data to the policy, and bring back only what it wrote."""

    def act(data: TensorDictBase) -> TensorDictBase:
        places = {leaf.device for leaf in data.values(True, True) if isinstance(leaf, torch.Tensor)}
        if places <= {policy_device}:
            return policy(data)
        # An env without a device may spread its outputs. It then gets its action on the host.
        home = places.pop() if len(places) == 1 else CPU
        moved = data.to(policy_device, non_blocking=False)
        inputs = {key: (leaf, leaf._version) for key, leaf in moved.items(True, True) if torch.is_tensor(leaf)}
        moved = policy(moved)
        unchanged = [
            key for key, (leaf, version) in inputs.items() if moved.get(key, None) is leaf and leaf._version == version
        ]
        return moved.exclude(*unchanged).to(home, non_blocking=False).clear_device_()

    return act


def _dump(env: EnvBase, suffix: str | None) -> None:
    for layer in layers(env):
        if isinstance(layer, TransformedEnv):
            layer.transform.dump(suffix=suffix)
    if (batched := batched_base(env)) is not None:
        # The workers' recorders share one tag, and would overwrite each other's videos.
        names = [f"worker{index}" for index in range(batched.num_workers)] if batched.num_workers > 1 else [""]
        call_in_workers(batched, _dump, [("_".join(filter(None, [suffix, name])) or None,) for name in names])
