"""Whether torchrl's compiled segment trees are there. ``status`` asks before torch is imported."""

from __future__ import annotations

import sys


def is_loaded() -> str | None:
    return "torchrl's compiled segment trees import" if "torchrl._torchrl" in sys.modules else None
