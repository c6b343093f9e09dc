"""Fixes for the transforms of ``torchrl.envs.llm``."""
