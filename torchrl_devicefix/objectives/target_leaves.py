"""The pairs of tensors that a target updater works on, found once for as long as the loss holds the same ones."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

LAZY = (nn.UninitializedParameter, nn.UninitializedBuffer)  # torch.compile cannot trace is_lazy
# The name of a network's parameters in the loss, and the nested key of a tensor in them.
Key = tuple[str, tuple[str, ...]]


def tensors_at(loss: Any, name: str, key: tuple[str, ...]) -> tuple[torch.Tensor, torch.Tensor]:
    """The source and its target."""
    return getattr(loss, name).get(key), getattr(loss, f"target_{name}").get(key)


def selected_keys(updater: Any) -> list[Key]:
    """What upstream's own step updates."""
    return [(key[0], key[1:]) for key in updater._sources.keys(True, True)]


def remember(updater: Any, topic: str, value: Any) -> None:
    """Keep a value in the loss's cache, which every move, load and copy drops. Lazy layers would outdate it."""
    loss = updater.loss_module
    if not any(getattr(loss._modules[name], "uninitialized_keys", None) for name in updater._target_names):
        vars(loss).setdefault("_cache", {})[f"{topic} {id(updater)}"] = updater._targets, value


def recall(updater: Any, topic: str) -> Any:
    """``None`` unless the value was found for the updater's present selection."""
    selection, value = vars(updater.loss_module).get("_cache", {}).get(f"{topic} {id(updater)}", (None, None))
    return value if selection is updater._targets else None
