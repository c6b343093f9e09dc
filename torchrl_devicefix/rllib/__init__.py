"""Fixes for RLlib."""

from torchrl_devicefix.swap import Fix

FIXES: tuple[Fix, ...] = ()
