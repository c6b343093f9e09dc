"""Plain words for what PyTorch refuses on the device's behalf, before any of its Python code is asked."""

from __future__ import annotations

import torch

from torchrl_devicefix.testing.simulator.memory import NAME


def explain_refusal(error: BaseException) -> str | None:
    """Why the simulated device caused ``error``, or ``None`` if it did not."""
    # Only a kernel in place of the CPU's `empty` could catch this earlier. PyTorch calls that operator while it holds
    # a generator's lock, so one that needs the GIL could deadlock.
    lacks_allocator = isinstance(error, NotImplementedError) and "getPinnedMemoryAllocator" in str(error)
    if not lacks_allocator or torch._C._get_privateuse1_backend_name() != NAME:
        return None
    return (
        "The simulated device cannot allocate pinned memory, so pin_memory=True fails in a factory such as "
        "torch.empty. Make the tensor without it and call .pin_memory(), which works, "
        "or pose as CUDA."
    )
