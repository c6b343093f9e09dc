"""Fixes for the transforms of ``torchrl.envs.llm``."""

from torchrl_devicefix.swap import Fix

FIXES: tuple[Fix, ...] = (
    Fix(
        "kl.move",
        "KLRewardTransform's reference model, coefficient and inputs end up on different devices.",
        source="envs.llm.kl",
        after="torchrl.envs.llm",
    ),
)
