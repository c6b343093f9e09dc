"""Steering an upstream method through the attributes that it reads."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def shadowed(obj: object, **attributes: Any) -> Iterator[None]:
    """Give an instance other attributes for a while."""
    own = vars(obj)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            own.pop(name, None)
        own.update(before)
