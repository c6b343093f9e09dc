"""Keeping the state that the whole process shares as it was."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torchrl.checkpoint import GlobalRNGState

from torchrl_devicefix.placement.devices import is_accelerator


@contextmanager
def process_state_kept(*devices: torch.device | None) -> Iterator[None]:
    """Put back the random streams of Python, NumPy, torch and the given devices, and torch's thread count.

    Starting or closing a ParallelEnv changes the thread count, and with it the speed and the rounding of training.
    """
    with ExitStack() as undo:
        streams = GlobalRNGState()
        undo.callback(streams.load_state_dict, streams.state_dict())
        for device in filter(is_accelerator, set(devices)):
            backend = torch.get_device_module(device)
            if hasattr(backend, "get_rng_state"):
                undo.callback(backend.set_rng_state, backend.get_rng_state(device), device)
        undo.callback(_set_thread_count, torch.get_num_threads())
        yield


def _set_thread_count(count: int) -> None:
    if torch.get_num_threads() != count:
        torch.set_num_threads(count)
