"""Fixes for ``torchrl.checkpoint.Checkpoint``."""
