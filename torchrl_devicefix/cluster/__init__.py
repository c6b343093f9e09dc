"""Carries the fixes to the workers of the Ray and torch.distributed collectors."""

from torchrl_devicefix.swap import Fix

FIXES: tuple[Fix, ...] = ()
