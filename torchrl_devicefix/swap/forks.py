"""Forking, where the platform has it."""

from __future__ import annotations

import os
from collections.abc import Callable


def after_fork(action: Callable[[], object]) -> None:
    """Call this in every child that is forked from now on. Windows forks none."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=action)
