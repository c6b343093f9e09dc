"""Fixes for actors and exploration modules."""

from torchrl_devicefix.swap import Fix

FIXES: tuple[Fix, ...] = ()
