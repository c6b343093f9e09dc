"""The ways back for a trainer's components, if a load fails after some have taken their state."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torchrl.checkpoint import GlobalRNGState

from torchrl_devicefix.state.components import guard, guard_attributes
from torchrl_devicefix.state.streams import bookmark
from torchrl_devicefix.state.transaction import needs_guard, on_failure
from torchrl_devicefix.trainers.hooks import behind


def guard_all(components: Iterable[Any]) -> None:
    on_failure(bookmark())
    for component in components:
        if hasattr(type(component), "get_collector"):  # it wraps a collector, which undoes its own load
            needs_guard(component)
            guard_attributes(component, "seed", "collector")
        elif not isinstance(component, GlobalRNGState):
            guard(behind(component))
