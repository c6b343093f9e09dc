"""Calling and restarting the workers of batched envs and collectors."""
