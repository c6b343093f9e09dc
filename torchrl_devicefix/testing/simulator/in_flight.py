"""The downloads that ``late_copies`` holds back."""

from __future__ import annotations

import collections
import threading

import torch

from torchrl_devicefix.testing.simulator import memory

# A real device catches up in the end, and a loop that never waits must not fill the memory.
_MAX_COPIES = 1024
_MAX_BYTES = 64 * 2**20

#: Pairs of a target and the values that it is waiting for, oldest first.
copies: collections.deque[tuple[torch.Tensor, torch.Tensor]] = collections.deque()
_bytes = 0
_lock = threading.RLock()


def hold_back(result: torch.Tensor) -> None:
    """Replace the values of a download with garbage until it lands."""
    global _bytes
    # Through an alias, so that neither autograd nor the tensor's version counter sees it.
    with _lock, torch.inference_mode():
        target = memory.alias(result, result.untyped_storage())
        copies.append((target, target.clone()))
        _bytes += target.nbytes
        if target.is_floating_point() or target.is_complex():
            target.fill_(torch.nan)
        else:
            target.copy_(target.bitwise_not() if target.dtype == torch.bool else target.long().bitwise_not())
        while len(copies) > 1 and (len(copies) > _MAX_COPIES or _bytes > _MAX_BYTES):
            _land_oldest()


def land() -> None:
    """What waiting for the device does."""
    with _lock:
        while copies:
            _land_oldest()


def land_into(host: torch.Tensor) -> None:
    """The device works in order, so an upload from ``host`` comes after the downloads into it."""
    with _lock:
        storage = host.untyped_storage()
        while any(target.untyped_storage() is storage for target, _ in copies):
            _land_oldest()


def _land_oldest() -> None:
    global _bytes
    target, values = copies.popleft()
    _bytes -= target.nbytes
    with torch.inference_mode():
        target.copy_(values)
