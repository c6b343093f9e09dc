"""Trajectories that a collector with ``trajs_per_batch`` has begun or finished, but not yet handed out."""

from __future__ import annotations

from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.utils import NestedKey

from torchrl_devicefix.placement.host_state import decode_tensordict, encode_tensordict

_LOADED = "_loaded_trajectories"


def save(collector: Any) -> dict[str, Any] | None:
    if _LOADED in vars(collector):
        return vars(collector)[_LOADED]
    begun, finished = getattr(collector, "_traj_assembly", ({}, []))
    if not (begun or finished):
        return None
    return {
        "begun": {int(traj_id): list(map(encode_tensordict, chunks)) for traj_id, chunks in begun.items()},
        "finished": list(map(encode_tensordict, finished)),
    }


def load(collector: Any, saved: dict[str, Any] | None) -> None:
    """Keep them until ``hand_back``: their containers are made only when iteration starts."""
    vars(collector).pop(_LOADED, None)
    if saved is not None:
        vars(collector)[_LOADED] = saved


def hand_back(collector: Any, like: TensorDictBase | None) -> None:
    """Put each entry on the device that it has in ``like``, a new batch, with which it will be joined."""
    if _LOADED not in vars(collector) or not hasattr(collector, "_traj_assembly"):
        return

    def place(key: NestedKey, saved: torch.Tensor) -> torch.Tensor:
        own = None if like is None else like.get(key, None)
        return saved if own is None else saved.to(own.device)

    def decode(encoded: Any) -> TensorDictBase:
        steps = decode_tensordict(encoded)
        if like is not None and like.device is not None:
            return steps.to(like.device)
        return steps.named_apply(place, nested_keys=True, filter_empty=False)

    saved = vars(collector).pop(_LOADED)
    begun, finished = collector._traj_assembly
    begun.update({traj_id: list(map(decode, chunks)) for traj_id, chunks in saved["begun"].items()})
    finished.extend(map(decode, saved["finished"]))
    collector._record_pending_trajectory_frames(sum(chunk.numel() for chunks in begun.values() for chunk in chunks))
