"""Whether an episode has ended, without asking the device where the host knows."""

from __future__ import annotations

import weakref
from typing import Any

import torch

_uploaded_flags: weakref.WeakKeyDictionary[Any, list[tuple[torch.Tensor, bool]]] = weakref.WeakKeyDictionary()


def is_any_set(env: Any, flags: list[torch.Tensor]) -> bool:
    """Whether one of these done flags, which come from ``env`` or from transforms on it, is set. At most one wait."""
    if all(flag.is_cpu for flag in flags):
        return any(flag if flag.ndim < 2 else flag.any() for flag in flags)
    values = [_host_value(env, flag) for flag in flags]
    return bool(torch.stack(flags).any()) if None in values else any(values)


def note_uploaded_flags(env: Any, flags: list[tuple[torch.Tensor, bool]]) -> None:
    """Remember the done flags that a step sent to the device, each with whether any of it is set."""
    _uploaded_flags[env] = flags


def _host_value(env: Any, flag: torch.Tensor) -> bool | None:
    for uploaded, value in _uploaded_flags.get(env, ()):
        if flag is uploaded and not flag.is_inference() and not flag._version:  # nothing has written to it since
            return value
    return None
