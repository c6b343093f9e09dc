"""Fixes for the transforms that hold a reference model."""

from torchrl_devicefix.swap import Fix

FIXES: tuple[Fix, ...] = ()
