"""Fixes for DMControlEnv and DMControlWrapper."""

from torchrl_devicefix.swap import Fix

FIXES: tuple[Fix, ...] = ()
