"""What upstream's recorder is shown in place of its env, so that its own code can still compute the results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from tensordict import TensorDictBase, unravel_key
from tensordict.utils import NestedKey
from torchrl.envs import Compose, EnvBase, InitTracker, TransformedEnv
from torchrl.envs.utils import _make_compatible_policy
from torchrl.modules.utils.utils import _compute_missing_env_transforms

from torchrl_devicefix.devices.backends import CPU
from torchrl_devicefix.devices.location import weights_device
from torchrl_devicefix.devices.step_mover import StepMover
from torchrl_devicefix.workers.calls import call_in_workers
from torchrl_devicefix.workers.nesting import batched_base, layers

Policy = Callable[[TensorDictBase], TensorDictBase]
_ADDED_BY_UPSTREAM = ("mask", "traj_ids")


def _ignore(*_args: Any, **_kwargs: Any) -> None:
    pass


def module_behind(policy: object) -> object:
    """The module whose method the policy is, or else the policy."""
    owner = getattr(policy, "__self__", None)
    return owner if isinstance(owner, torch.nn.Module) else policy


def env_stand_in(env: EnvBase, log_keys: Sequence[NestedKey]) -> SimpleNamespace:
    """Rolls out and dumps videos like the env, and ignores requests to close it or to change its mode."""
    return SimpleNamespace(
        rollout=lambda **kwargs: _fit_for_logging(_rollout(env, **kwargs), env, log_keys),
        transform=SimpleNamespace(dump=lambda suffix: _dump(env, suffix)),
        close=_ignore,
        eval=_ignore,
        train=_ignore,
    )


def _rollout(env: EnvBase, *, policy: Any, auto_cast_to_device: bool, **kwargs: Any) -> TensorDictBase:
    if kwargs.get("break_when_all_done") and "done" not in env.done_keys:
        # Upstream looks for that flag at the root only, and would step for ever.
        if env.batch_size.numel() > 1:
            raise ValueError("record_episodes needs a root 'done' in a batched env. Use record_frames instead.")
        kwargs.update(break_when_all_done=False, break_when_any_done=True)
    # Buffers made under inference mode could never be updated outside it.
    with torch.inference_mode(False), torch.no_grad():
        module = module_behind(policy)
        env, policy_device = _with_recurrent_state(env, module), weights_device(module, or_first=True)
        if policy_device is not None and (env.device is None or policy_device != env.device):
            policy = _make_compatible_policy(policy, env.observation_spec, env=env, fast_wrap=True)
            policy, kwargs["trust_policy"] = _across_devices(policy, policy_device), True
        return env.rollout(policy=policy, **kwargs)


def _with_recurrent_state(env: EnvBase, policy: object) -> EnvBase:
    """A collector can add the transforms that a recurrent policy needs, so a config's env may well lack them."""
    if "is_init" not in getattr(policy, "in_keys", ()):
        return env
    missing = _compute_missing_env_transforms(env, policy)
    if not any(isinstance(transform, InitTracker) for transform in missing):
        return env
    return TransformedEnv(env, Compose(*missing), auto_unwrap=False)


def _fit_for_logging(rollout: TensorDictBase, env: EnvBase, log_keys: Sequence[NestedKey]) -> TensorDictBase:
    """Upstream tells episodes apart by a root ``done``, and along one batch dimension only."""
    if rollout.batch_size[1:-1].numel() > 1:
        rollout = rollout.reshape(-1, rollout.shape[-1])
    if rollout.get(("next", "done"), None) is None:
        flags = [rollout.get(("next", key)).reshape(*rollout.shape, -1) for key in env.done_keys]
        rollout.set(("next", "done"), torch.cat(flags, -1).any(-1, keepdim=True))
    for key in log_keys:
        if key not in _ADDED_BY_UPSTREAM and rollout.get(key, None) is None:
            rewards = [unravel_key(("next", reward)) for reward in env.reward_keys]
            raise KeyError(f"The recorder's log_keys name {key!r}, which the rollout lacks. Its rewards are {rewards}.")
    return rollout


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


def _dump(env: EnvBase, suffix: str | None) -> None:
    for layer in layers(env):
        if isinstance(layer, TransformedEnv):
            layer.transform.dump(suffix=suffix)
    if (batched := batched_base(env)) is not None:
        # The workers' recorders share one tag, and would overwrite each other's videos.
        names = [f"worker{index}" for index in range(batched.num_workers)] if batched.num_workers > 1 else [""]
        call_in_workers(batched, _dump, [("_".join(filter(None, [suffix, name])) or None,) for name in names])
