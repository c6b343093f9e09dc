"""What the fast paths of a loss's call share."""

from __future__ import annotations

from typing import Any

import torch
from tensordict import TensorDict

NO_BATCH = torch.Size()


def assembled(entries: dict[str, Any], shape: torch.Size, device: torch.device | None = None) -> Any:
    """A tensordict that takes over ``entries``, with no check and no copy."""
    result = object.__new__(TensorDict)
    result.__dict__ = {"_device": device, "_tensordict": entries, "_batch_size": shape, "_td_dim_names": None}
    return result
