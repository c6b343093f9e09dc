"""What the fast paths of a loss's call share."""

from __future__ import annotations

import re
from typing import Any

import tensordict
import torch
from tensordict import TensorDict

NO_BATCH = torch.Size()
_OLDEST_REVIEWED = (0, 15, 7)


def older_tensordict() -> str | None:
    if tuple(map(int, re.findall(r"\d+", tensordict.__version__)[:3])) < _OLDEST_REVIEWED:
        return f"it speeds up code that tensordict has from {'.'.join(map(str, _OLDEST_REVIEWED))} on"
    return None


def assembled(entries: dict[str, Any], shape: torch.Size, device: torch.device | None = None) -> Any:
    """A tensordict that takes over ``entries``, with no check and no copy."""
    result = object.__new__(TensorDict)
    result.__dict__ = {"_device": device, "_tensordict": entries, "_batch_size": shape, "_td_dim_names": None}
    return result
