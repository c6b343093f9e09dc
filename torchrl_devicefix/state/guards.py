"""The ways back from a failed load for plain objects. Gymnasium's workers use them, and need not import torch."""

from __future__ import annotations

import copy
from collections import deque
from typing import Any

import numpy as np

from torchrl_devicefix.state.transaction import on_failure


def guard_attributes(obj: object, *names: str) -> None:
    """Have a failed transaction bind these attributes as they are now."""
    own = vars(obj)
    for name in names:
        on_failure(own.__setitem__, name, own[name]) if name in own else on_failure(own.pop, name, None)


def guard_items(value: Any) -> None:
    """Have a failed transaction fill a container or an array as it is now."""
    if isinstance(value, dict | list | set | deque):
        on_failure(refill, value, copy.copy(value))
    elif isinstance(value, np.ndarray) and value.flags.writeable:
        on_failure(np.copyto, value, value.copy())


def refill(container: Any, contents: Any) -> None:
    container.clear()
    container.extend(contents) if isinstance(container, list | deque) else container.update(contents)
