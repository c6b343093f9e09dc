"""What happens when the host waits for a simulated device."""

from __future__ import annotations

import warnings

import torch

from torchrl_devicefix.testing.simulator import capture, in_flight
from torchrl_devicefix.testing.simulator.memory import DEVICE

_SILENT, _WARN, _RAISE = range(3)
_debug_mode = _SILENT


def set_debug_mode(mode: int) -> None:
    global _debug_mode
    if mode not in (_SILENT, _WARN, _RAISE):
        raise RuntimeError("invalid value of debug_mode, expected one of 0,1,2")
    _debug_mode = mode


def debug_mode() -> int:
    return _debug_mode


def matter() -> bool:
    """Whether a wait would have any effect now."""
    return bool(in_flight.copies or _debug_mode or capture.current())


def wait(device: torch.device | None = None, *, reported: bool = True) -> None:
    """``reported`` is false for the waits that ``torch.cuda.set_sync_debug_mode`` does not see."""
    __tracebackhide__ = True
    if device != DEVICE:
        if reported and _debug_mode == _RAISE:
            raise RuntimeError("called a synchronizing CUDA operation")
        if reported and _debug_mode == _WARN:
            warnings.warn("called a synchronizing CUDA operation", stacklevel=2)
        if graph := capture.current():
            raise graph.spoil()
    in_flight.land()
