"""Fixes for CatFrames and the other transforms that hold state."""

from torchrl_devicefix.swap import Fix

FIXES: tuple[Fix, ...] = ()
