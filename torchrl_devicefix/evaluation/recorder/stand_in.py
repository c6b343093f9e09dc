"""What upstream's recorder is shown in place of its env, so that its own code can still compute the results."""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from tensordict import TensorDictBase, unravel_key
from tensordict.utils import NestedKey
from torchrl.envs import EnvBase

from torchrl_devicefix.evaluation.rollouts import roll_out
from torchrl_devicefix.evaluation.videos import dump_videos

_ADDED_BY_UPSTREAM = ("mask", "traj_ids")


def _ignore(*_args: Any, **_kwargs: Any) -> None:
    pass


def env_stand_in(env: EnvBase, log_keys: Sequence[NestedKey]) -> SimpleNamespace:
    """Rolls out and dumps videos like the env, and ignores requests to close it or to change its mode."""
    return SimpleNamespace(
        rollout=lambda **kwargs: _fit_for_logging(_rollout(env, **kwargs), env, log_keys),
        transform=SimpleNamespace(dump=lambda suffix: dump_videos(env, suffix=suffix)),
        close=_ignore,
        eval=_ignore,
        train=_ignore,
    )


def _rollout(env: EnvBase, *, auto_cast_to_device: bool, **kwargs: Any) -> TensorDictBase:
    if kwargs.get("break_when_all_done") and "done" not in env.done_keys and env.batch_size.numel() > 1:
        raise ValueError("record_episodes needs a root 'done' in a batched env. Use record_frames instead.")
    return roll_out(env, **kwargs)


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
