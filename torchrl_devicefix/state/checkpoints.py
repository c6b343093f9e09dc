"""What comes before the load of a ``Checkpoint``, whether a script or a trainer asks for it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from torchrl.checkpoint import Checkpoint, GlobalRNGState

from torchrl_devicefix.state.files import check_complete
from torchrl_devicefix.state.stateful import guard, guard_contents
from torchrl_devicefix.state.streams import bookmark
from torchrl_devicefix.state.transaction import needs_guard, on_failure


def guard_component(component: Any) -> None:
    if isinstance(component, dict | list):
        guard_contents(component)
    elif isinstance(component, GlobalRNGState):
        on_failure(bookmark())
    else:
        guard(component)


def prepare_load(
    checkpoint: Checkpoint, path: str | Path, names: Iterable[str], guard: Callable[[Any], None] = guard_component
) -> None:
    """Check the files of these components and note their ways back, once in a transaction."""
    if new := [name for name in names if needs_guard(checkpoint._components[name])]:
        check_complete(path, new)
        for name in new:
            guard(checkpoint.components[name])
