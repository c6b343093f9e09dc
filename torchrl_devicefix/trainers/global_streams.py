"""The random streams of a checkpoint, on a machine with other devices."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torchrl import checkpoint

from torchrl_devicefix.devices.backends import IN_TREE, devices_in_use, out_of_tree_name
from torchrl_devicefix.state import envelope
from torchrl_devicefix.state.envelope import KEY
from torchrl_devicefix.state.streams import note_restore, read_streams, set_streams
from torchrl_devicefix.swap import Fix, Upstream, fix

FIX = Fix(
    "trainers.components",
    "A checkpoint's random streams leave out some accelerators, and do not load without the others.",
    remedy="They cover any accelerator and load on any machine.",
)


class GlobalRNGState(checkpoint.GlobalRNGState):
    """A ``GlobalRNGState`` that covers any accelerator, and loads on a machine without it."""

    @fix(FIX)
    def state_dict(self, upstream: Upstream) -> dict[str, Any]:
        state = upstream()
        if devices := devices_in_use(out_of_tree_name()):
            state[KEY] = envelope.stamp(streams=read_streams(devices))
        return state

    @fix(FIX)
    def load_state_dict(self, upstream: Upstream, state_dict: Mapping[str, Any]) -> None:
        state = dict(state_dict)
        for name in IN_TREE:
            backend, key = getattr(torch, name), f"torch_{name}"
            if not backend.is_available():
                state.pop(key, None)
            elif isinstance(state.get(key), list):
                state[key] = state[key][: backend.device_count()]
        if others := envelope.note(state, KEY):
            set_streams(others["streams"], devices_in_use(out_of_tree_name()))
        upstream(state)
        note_restore()
