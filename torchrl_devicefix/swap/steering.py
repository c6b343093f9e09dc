"""Ways to steer upstream code that has no argument for it."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, TypeVar

_T = TypeVar("_T")


@contextlib.contextmanager
def shadowed(obj: object, **attributes: Any) -> Iterator[None]:
    """Give an instance other attributes for a while."""
    own = vars(obj)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        own.update(before)  # first, so that another thread never finds one of them missing
        for name in attributes.keys() - before.keys():
            own.pop(name, None)


def calling_instances(cls: type[_T], method: str) -> Iterator[_T]:
    """The instances of ``cls`` that are running ``method`` further up this thread's stack.

    torchrl uses ``clone`` and ``load_state_dict`` both to copy state and to share it, and only the caller tells the two
    apart. A flag set by an override of that caller would be missing where a drop-in class runs with the swap off.
    """
    for frame in frames_of():
        if frame.f_code.co_name == method and isinstance(instance := frame.f_locals.get("self"), cls):
            yield instance


def is_called_by(function: Callable[..., object]) -> bool:
    """Whether this function of a library is running further up this thread's stack."""
    return any(frame.f_code is function.__code__ for frame in frames_of())


def frames_of(thread: int | None = None) -> Iterator[FrameType]:
    """The stack of this thread or of another, innermost first. Only the libraries' own frames mean anything."""
    frame = sys._getframe(1) if thread is None else sys._current_frames().get(thread)
    while frame is not None:
        yield frame
        frame = frame.f_back


class OnUnpickle:
    """Turns into the result of a call when it is unpickled or deep-copied. No trace of this class is left."""

    def __init__(self, function: Callable[..., object], *arguments: Any) -> None:
        self._call = (function, arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call
