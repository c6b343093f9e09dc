"""Fixes for the collectors that run on one machine."""

from torchrl_devicefix.swap import Fix

FIXES: tuple[Fix, ...] = ()
