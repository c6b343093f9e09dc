"""A ConsistentDropoutModule names its mask after its own address, so a resumed run has other names."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

from torch import nn
from torchrl.modules import ConsistentDropoutModule


def mask_keys(policy: object) -> dict[str, str]:
    """The name of each mask, by the path of its module."""
    return {
        path: module.in_keys[1]
        for path, module in (policy.named_modules() if isinstance(policy, nn.Module) else ())
        if isinstance(module, ConsistentDropoutModule) and isinstance(module.in_keys[1], str)
    }


def with_masks_of(policy: object, record: dict[str, Any]) -> dict[str, Any]:
    """A collector's record, with its masks named as ``policy`` names them."""
    own = mask_keys(policy)
    names = {saved: own[path] for path, saved in record.get("mask_keys", {}).items() if path in own}
    return _renamed(record, names) if names else record


def _renamed(value: Any, names: Mapping[str, str]) -> Any:
    if isinstance(value, list):
        return [_renamed(item, names) for item in value]
    if not isinstance(value, dict):
        return value
    renamed = copy.copy(value)  # keeps a state dict's _metadata
    renamed.clear()
    renamed.update((names.get(key, key), _renamed(item, names)) for key, item in value.items())
    return renamed
