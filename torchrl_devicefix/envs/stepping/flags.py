"""Whether an episode has ended, without asking the device where the host knows."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

_uploaded_flags = WeakIdKeyDictionary()  # a user's env need not be hashable


def is_any_set(env: Any, flags: list[torch.Tensor]) -> bool:
    """Whether one of these done flags, which come from ``env`` or from transforms on it, is set. At most one wait."""
    for flag in flags:
        if not flag.is_cpu:
            return _is_any_set_on_a_device(env, flags)
        if flag.item() if flag.numel() == 1 else flag.any():
            return True
    return False


def note_uploaded_flags(env: Any, flags: list[tuple[torch.Tensor, bool]]) -> None:
    """Remember the done flags that a step sent to the device, each with whether any of it is set."""
    _uploaded_flags[env] = flags


def _is_any_set_on_a_device(env: Any, flags: list[torch.Tensor]) -> bool:
    unknown = []
    for flag in flags:
        if (value := bool(flag.any()) if flag.is_cpu else _host_value(env, flag)) is None:
            unknown.append(flag.reshape(-1))
        elif value:
            return True
    return bool(unknown) and bool(torch.cat(unknown).any())


def _host_value(env: Any, flag: torch.Tensor) -> bool | None:
    for uploaded, value in _uploaded_flags.get(env, ()):
        if flag is uploaded and not flag.is_inference() and not flag._version:  # nothing has written to it since
            return bool(value)
    return None
