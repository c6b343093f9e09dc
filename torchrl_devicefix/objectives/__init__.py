"""Fixes for losses, value estimators and target updaters."""

from torchrl_devicefix.swap import Fix

FIXES: tuple[Fix, ...] = ()
