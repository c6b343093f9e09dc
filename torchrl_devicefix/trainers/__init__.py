"""Fixes for the trainers."""

from torchrl_devicefix.swap import Fix

FIXES: tuple[Fix, ...] = ()
