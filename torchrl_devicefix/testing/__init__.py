"""A simulated accelerator, for catching device bugs on a CPU."""

from __future__ import annotations

import importlib

import torch


def simulated_device() -> torch.device:
    """Register the simulated device and return it."""
    return importlib.import_module("torchrl_devicefix.testing._prototype").SIM
