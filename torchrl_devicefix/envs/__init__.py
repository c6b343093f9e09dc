"""Fixes for EnvBase and the batched envs."""

from torchrl_devicefix.swap import Fix

FIXES: tuple[Fix, ...] = (
    Fix(
        "envs.rollout",
        "A rollout with the policy on another device waits only for CUDA and MPS, and leaves its data there.",
        source="envs.rollouts",
        after="torchrl.envs",
    ),
    Fix(
        "envs.batched",
        "A batched env hands workers data that is on another device, or still in flight.",
        source="envs.batched",
        after="torchrl.envs",
    ),
)
