"""Fixes for EnvBase and the batched envs."""
