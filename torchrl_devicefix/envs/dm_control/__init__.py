"""Fixes for DMControlEnv and DMControlWrapper."""
