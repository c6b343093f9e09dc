"""Fixes for EnvBase and the batched envs."""

from torchrl_devicefix.swap import Fix

FIXES: tuple[Fix, ...] = ()
