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
    Fix(
        "envs.device_index",
        "On an accelerator other than CUDA or MPS that is named without an index, ParallelEnv overwrites its results.",
        source="envs.device_index",
        after="torchrl.envs",
    ),
    Fix(
        "envs.generator",
        "PendulumEnv and FinancialRegimeEnv leave their random generator behind on a move, and then cannot reset.",
        source="envs.generators",
        after="torchrl.envs",
    ),
)
