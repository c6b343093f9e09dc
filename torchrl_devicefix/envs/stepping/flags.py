"""Whether an episode has ended, without asking the device where the host knows."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

_uploaded_flags = WeakIdKeyDictionary()  # a user's env need not be hashable


def is_any_set(env: Any, tensordict: Any, keys: tuple[str, ...]) -> bool:
    """Whether one of these done flags, which come from ``env``, is set. At most one wait."""
    unknown = []
    for key in keys:
        if (flag := tensordict._get_str(key, None)) is None:
            continue
        if flag.is_cpu:
            is_set = flag.item() if flag.numel() == 1 else flag.any()
        elif (is_set := _host_value(env, flag)) is None:
            unknown.append(flag.reshape(-1))
        if is_set:
            return True
    return bool(unknown) and bool(torch.cat(unknown).any())


def note_uploaded_flags(env: Any, flags: list[tuple[torch.Tensor, bool]]) -> None:
    """Remember the done flags that a step sent to the device, each with whether any of it is set."""
    _uploaded_flags[env] = flags


def _host_value(env: Any, flag: torch.Tensor) -> bool | None:
    while (base := env._modules.get("base_env")) is not None:
        env = base
    for uploaded, value in _uploaded_flags.get(env, ()):
        if flag is uploaded and not flag.is_inference() and not flag._version:  # nothing has written to it since
            return bool(value)
    return None
