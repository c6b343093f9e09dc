"""The ways back for a trainer's components, if a load fails after some have taken their state."""

from __future__ import annotations

import contextlib
import copy
import tempfile
from collections.abc import Iterable
from typing import Any

from torchrl.checkpoint import GlobalRNGState
from torchrl.data import LazyMemmapStorage, ReplayBuffer
from torchrl.trainers import ReplayBufferTrainer

from torchrl_devicefix.state.components import guard, guard_attributes
from torchrl_devicefix.state.streams import bookmark
from torchrl_devicefix.state.transaction import at_end, needs_guard, on_failure


def guard_all(components: Iterable[Any]) -> None:
    on_failure(bookmark())
    for component in components:
        buffer = component.replay_buffer if isinstance(component, ReplayBufferTrainer) else component
        if isinstance(buffer, ReplayBuffer):
            with contextlib.suppress(Exception):  # one that cannot give its state may still be able to load one
                _guard_buffer(buffer)
        elif hasattr(type(component), "get_collector"):  # it wraps a collector, which undoes its own load
            guard_attributes(component, "seed", "collector")
        elif not isinstance(component, GlobalRNGState):
            guard(component)


def _guard_buffer(buffer: Any) -> None:
    storage = buffer.storage
    if getattr(storage, "initialized", True) is False:  # no state makes a lazy storage forget its layout
        on_failure(vars(storage).update, attributes := dict(vars(storage)))
        on_failure(buffer.load_state_dict, copy.deepcopy(buffer.state_dict()))
        on_failure(setattr, storage, "_len", 0)  # it lives in shared memory
        on_failure(vars(storage).update, attributes)
    elif not isinstance(storage, LazyMemmapStorage):
        guard(buffer)
    elif needs_guard(buffer):  # it may not fit in memory
        at_end((folder := tempfile.TemporaryDirectory()).cleanup)
        buffer.dumps(folder.name)
        on_failure(buffer.loads, folder.name)
