"""A simulated accelerator, for catching device bugs on a CPU."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any

import torch

from torchrl_devicefix.testing.contract import ContractError

__all__ = ["ContractError", "late_copies", "no_float64", "simulated_device"]


def _backend() -> Any:
    return importlib.import_module("torchrl_devicefix.testing._prototype")


def simulated_device() -> torch.device:
    """Register the simulated device and return it."""
    return _backend().SIM


@contextlib.contextmanager
def _option(name: str) -> Iterator[None]:
    backend = _backend()
    before = getattr(backend, name)
    setattr(backend, name, True)
    try:
        yield
    finally:
        setattr(backend, name, before)
        backend._land()


def late_copies() -> contextlib.AbstractContextManager[None]:
    """Fill non-blocking downloads with garbage until something waits for the device."""
    return _option("late_copies")


def no_float64() -> contextlib.AbstractContextManager[None]:
    """Refuse float64 tensors on the device, as MPS does."""
    return _option("no_float64")
