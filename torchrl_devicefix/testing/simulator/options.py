"""The two ways to make the device stricter. They hold for every thread, and for workers started meanwhile."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from torchrl_devicefix.testing.simulator import children, in_flight

#: One entry for each block that is open.
active: list[str] = []


def activate(names: list[str]) -> None:
    active[:] = names
    children.pass_on(options=active)


@contextlib.contextmanager
def _with_option(name: str) -> Iterator[None]:
    activate([*active, name])
    try:
        yield
    finally:
        active.remove(name)
        activate(active)


@contextlib.contextmanager
def late_copies() -> Iterator[None]:
    """Make a non-blocking download arrive only when something waits for the device.

    Until then the result holds NaN, or for integers and booleans the right value with every bit flipped.
    """
    try:
        with _with_option("late_copies"):
            yield
    finally:
        if "late_copies" not in active:
            in_flight.land()


@contextlib.contextmanager
def no_float64() -> Iterator[None]:
    """Make the creation of a float64 or complex128 tensor on the device raise ``TypeError``, as on MPS."""
    with _with_option("no_float64"):
        yield


def check_dtype(dtype: torch.dtype, device: torch.device) -> None:
    if "no_float64" in active and dtype in (torch.float64, torch.complex128):
        name = str(dtype).removeprefix("torch.")
        raise TypeError(
            f"Cannot convert a {device.type} Tensor to {name} dtype: inside no_float64() the simulated device, "
            "like MPS, doesn't support float64. Please use float32 instead."
        )
