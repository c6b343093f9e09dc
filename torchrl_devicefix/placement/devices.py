"""Questions about devices that hold for any accelerator, whatever its name."""

from __future__ import annotations

import itertools

import torch

CPU = torch.device("cpu")


def is_accelerator(device: torch.device | None) -> bool:
    return device is not None and device.type not in ("cpu", "meta")


def device_of(module: object) -> torch.device | None:
    """The device of a module's first parameter, or else of its first buffer. ``None`` if it has neither."""
    if not isinstance(module, torch.nn.Module):
        return None
    first = next(itertools.chain(module.parameters(), module.buffers()), None)
    return None if first is None else first.device


def wait_for(device: torch.device | None) -> None:
    """Block until the copies and kernels queued on an accelerator are done."""
    if device is None or not is_accelerator(device):
        return
    synchronize = torch.get_device_module(device).synchronize
    if device.index is None or device.type == "mps":  # MPS takes no argument
        synchronize()
    else:
        synchronize(device)
