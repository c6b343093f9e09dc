"""Fixes for the recorder hook, LogValidationReward."""

from torchrl_devicefix.swap import Fix

FIXES: tuple[Fix, ...] = ()
