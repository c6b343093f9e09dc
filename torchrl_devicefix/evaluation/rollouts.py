"""A rollout of any policy in any env, wherever the two are and whichever transforms the env lacks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDictBase, unravel_key
from torchrl.envs import Compose, EnvBase, Transform, TransformedEnv
from torchrl.envs.utils import _make_compatible_policy
from torchrl.modules.utils.utils import _compute_missing_env_transforms

from torchrl_devicefix.devices.backends import CPU
from torchrl_devicefix.devices.location import weights_device
from torchrl_devicefix.devices.step_mover import StepMover

Policy = Callable[[TensorDictBase], TensorDictBase]


def module_behind(policy: object) -> object:
    """The module whose method the policy is, or else the policy."""
    owner = getattr(policy, "__self__", None)
    return owner if isinstance(owner, torch.nn.Module) else policy


def roll_out(env: EnvBase, policy: Any, **options: Any) -> TensorDictBase:
    if options.get("break_when_all_done") and "done" not in env.done_keys and env.batch_size.numel() == 1:
        # Upstream looks for that flag at the root only, and would step for ever.
        options.update(break_when_all_done=False, break_when_any_done=True)
    # Buffers made under inference mode could never be updated outside it.
    with torch.inference_mode(False), torch.no_grad():
        env = with_memory(env, policy)
        policy_device = weights_device(module_behind(policy), or_first=True)
        if policy_device is not None and (env.device is None or policy_device != env.device):
            policy = _make_compatible_policy(policy, env.observation_spec, env=env, fast_wrap=True)
            policy, options["trust_policy"] = _across_devices(policy, policy_device), True
        return env.rollout(policy=policy, **options)


def with_memory(env: EnvBase, policy: object) -> EnvBase:
    missing = missing_for_memory(env, policy)
    return TransformedEnv(env, Compose(*missing), auto_unwrap=False) if missing else env


def missing_for_memory(env: EnvBase, policy: object) -> list[Transform]:
    """The tracker and the primers that a recurrent policy needs. A collector can add them, so envs often lack them."""
    module = module_behind(policy)
    if isinstance(module, torch.nn.Module) and any(map(_has_memory, module.modules())):
        return _compute_missing_env_transforms(env, module)
    return []


def _has_memory(module: torch.nn.Module) -> bool:
    read, written = (
        [key if isinstance(key, tuple) else (key,) for key in map(unravel_key, keys)]
        for keys in (_keys(module, "in_keys"), _keys(module, "out_keys"))
    )
    is_primed = hasattr(type(module), "make_tensordict_primer")
    return any(key[-1] == "is_init" for key in read) or (is_primed and any(key[0] == "next" for key in written))


def _keys(module: torch.nn.Module, name: str) -> list[Any]:
    keys = getattr(module, name, None)
    return [key for key in keys if isinstance(key, str | tuple)] if isinstance(keys, list | tuple) else []


def _across_devices(policy: Policy, policy_device: torch.device) -> Policy:
    """Take the data to the policy, and bring back only what it wrote."""

    def act(data: TensorDictBase) -> TensorDictBase:
        places = {leaf.device for leaf in data.values(True, True) if isinstance(leaf, torch.Tensor)}
        if places <= {policy_device}:
            return policy(data)
        # An env without a device may spread its outputs. It then gets its action on the host.
        home = places.pop() if len(places) == 1 else CPU
        mover = StepMover()
        moved = mover.move(data, policy_device)
        inputs = {key: (leaf, leaf._version) for key, leaf in moved.items(True, True) if torch.is_tensor(leaf)}
        moved = policy(moved)
        unchanged = [
            key for key, (leaf, version) in inputs.items() if moved.get(key, None) is leaf and leaf._version == version
        ]
        return mover.move(moved.exclude(*unchanged), home).clear_device_()

    return act
