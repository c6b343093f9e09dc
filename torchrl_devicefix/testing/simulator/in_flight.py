"""Copies that nothing has waited for: the downloads that ``late_copies`` holds back, and uploads of pinned memory."""

from __future__ import annotations

import collections
import sys
import threading
from typing import NamedTuple

import torch

from torchrl_devicefix.diagnostics.sources import calling_lines, source_line
from torchrl_devicefix.testing.simulator import memory

# A real device catches up in the end, and a loop that never waits must not fill the memory.
_MAX_COPIES = 1024
_MAX_BYTES = 64 * 2**20


class _Copy(NamedTuple):
    host: torch.Tensor
    values: torch.Tensor  # what a download will bring, or what an upload must still find
    upload_line: str | None = None


#: Oldest first.
copies: collections.deque[_Copy] = collections.deque()
_bytes = 0
_lock = threading.RLock()


def hold_back(result: torch.Tensor) -> None:
    """Replace the values of a download with garbage until it lands."""
    with _lock, torch.inference_mode():
        target = _start(result)
        if target.is_floating_point() or target.is_complex():
            target.fill_(torch.nan)
        else:
            target.copy_(target.bitwise_not() if target.dtype == torch.bool else target.long().bitwise_not())


def watch(source: torch.Tensor) -> None:
    """The device reads pinned memory when it gets to the upload, so that has to stay as it is until a wait."""
    place, _ = calling_lines(sys._getframe())
    with _lock, torch.inference_mode():
        _start(source, source_line(*place) if place else "a line inside PyTorch")


def land() -> None:
    """What waiting for the device does."""
    with _lock:
        while copies:
            _land_oldest()


def land_before(host: torch.Tensor, *, upload: bool) -> None:
    """The device works in order, so a copy from or to ``host`` comes after those in the other direction."""
    with _lock:
        storage = host.untyped_storage()
        while any(copy.host.untyped_storage() is storage and upload != bool(copy.upload_line) for copy in copies):
            _land_oldest()


def _start(host: torch.Tensor, upload_line: str | None = None) -> torch.Tensor:
    global _bytes
    while copies and (len(copies) >= _MAX_COPIES or _bytes + host.nbytes > _MAX_BYTES):
        _land_oldest()
    # Through an alias, so that neither autograd nor the tensor's version counter sees it.
    host = memory.alias(host, host.untyped_storage())
    copies.append(_Copy(host, host.clone(), upload_line))
    _bytes += host.nbytes
    return host


def _land_oldest() -> None:
    global _bytes
    host, values, upload_line = copies.popleft()
    _bytes -= host.nbytes
    with torch.inference_mode():
        if upload_line is None:
            host.copy_(values)
        elif not ((host == values) | ((host != host) & (values != values))).all():
            raise RuntimeError(
                f"Pinned memory was overwritten while its non-blocking upload, at {upload_line}, was in flight. "
                "A GPU may get the old values or the new ones. Wait for the device before you reuse the buffer."
            )
