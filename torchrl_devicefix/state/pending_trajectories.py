"""Trajectories that a collector with ``trajs_per_batch`` has begun or finished, but not yet handed out."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.utils import NestedKey

from torchrl_devicefix.state.encoding import decode_tensordict, encode_tensordict
from torchrl_devicefix.state.stateful import guard_attributes

_LOADED = "_loaded_trajectories"


@dataclass
class PendingTrajectories:
    collector: Any

    def state_dict(self) -> dict[str, Any] | None:
        begun, finished = getattr(self.collector, "_traj_assembly", ({}, []))
        if _LOADED in vars(self.collector) or not (begun or finished):
            return vars(self.collector).get(_LOADED)
        return {
            "begun": {int(traj_id): list(map(encode_tensordict, chunks)) for traj_id, chunks in begun.items()},
            "finished": list(map(encode_tensordict, finished)),
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Keep them until ``hand_back``: their containers are made only when iteration starts."""
        vars(self.collector)[_LOADED] = saved


def holds_any(collector: Any) -> bool:
    return _LOADED in vars(collector) or any(vars(collector).get("_traj_assembly", ()))


def forget(collector: Any) -> None:
    guard_attributes(collector, _LOADED)
    vars(collector).pop(_LOADED, None)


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
