"""Fixes for the loggers and recorders of ``torchrl.record``."""
