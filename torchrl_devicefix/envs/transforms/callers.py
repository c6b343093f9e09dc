"""Finding out which of torchrl's own methods is calling.

torchrl uses ``clone`` and ``load_state_dict`` both to copy state and to share it, and only the caller tells the two
apart. A flag set by an override of that caller would be missing where a drop-in class runs with the swap off.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import TypeVar

from torchrl.envs import Compose

_T = TypeVar("_T")


def calling_instances(cls: type[_T], method: str) -> Iterator[_T]:
    """The instances of ``cls`` that are running ``method`` further up this thread's stack."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == method and isinstance(instance := frame.f_locals.get("self"), cls):
            yield instance
        frame = frame.f_back


def building_parent() -> bool:
    """Whether a transform is being cloned for the ``parent`` of a later one.

    Such a clone has to share the episode's state, because FrameSkipTransform and NoopResetEnv step their parent.
    """
    return any(True for _ in calling_instances(Compose, "_rebuild_up_to"))
