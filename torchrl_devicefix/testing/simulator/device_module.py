"""Becomes ``torch.sim``: the functions that PyTorch and device-agnostic code expect of a device's module.

The device draws from the CPU's random stream, so that a seeded run gives the numbers that it gives on the CPU.
"""

from __future__ import annotations

import contextlib
from typing import Any

import torch

from torchrl_devicefix.testing.simulator import in_flight
from torchrl_devicefix.testing.simulator.memory import DEVICE, NAME, is_simulated


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return True


def _is_in_bad_fork() -> bool:
    return False  # it only decides whether the device is seeded, which is always safe


def device_count() -> int:
    return 1


def current_device() -> int:
    return 0


def set_device(device: Any) -> None:
    if device is not None and not is_simulated(f"{NAME}:{device}" if isinstance(device, int) else device):
        raise ValueError(f"Expected a {NAME} device, but got: {device}")


def device(device: Any) -> contextlib.AbstractContextManager[None]:
    set_device(device)
    return contextlib.nullcontext()


def synchronize(device: Any = None) -> None:
    in_flight.land()


def empty_cache() -> None:
    """Nothing is cached."""


def manual_seed(seed: int) -> None:
    torch.default_generator.manual_seed(seed)


manual_seed_all = manual_seed


def get_rng_state(device: Any = None) -> torch.Tensor:
    return torch.get_rng_state()


def set_rng_state(new_state: torch.Tensor, device: Any = None) -> None:
    torch.set_rng_state(new_state)


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


class Event:
    """There is one queue, so waiting for an event waits for everything."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def record(self, stream: Stream | None = None) -> None:
        pass

    def wait(self, stream: Stream | None = None) -> None:
        pass

    def query(self) -> bool:
        in_flight.land()  # or a loop that polls would never end
        return True

    def synchronize(self) -> None:
        in_flight.land()


class Stream(torch.Stream):
    """Every stream is the one queue. ``Tensor.record_stream`` insists on the base class."""

    query = Event.query  # type: ignore[assignment]
    synchronize = Event.synchronize  # type: ignore[assignment]

    def __new__(cls, *args: Any, **kwargs: Any) -> Stream:
        return super().__new__(cls, DEVICE)  # type: ignore[call-arg]

    def __enter__(self) -> Stream:
        return self

    def __exit__(self, *exception: object) -> None:
        pass

    def record_event(self, event: Any = None) -> Any:
        return event or Event()

    def wait_event(self, event: Any) -> None:
        pass

    def wait_stream(self, stream: torch.Stream) -> None:
        pass


def current_stream(device: Any = None) -> Stream:
    return Stream()


def stream(stream: Stream | None) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext()
