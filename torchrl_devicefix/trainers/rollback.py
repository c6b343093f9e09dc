"""Undoing a load that failed after some of a trainer's components had taken their state."""

from __future__ import annotations

import contextlib
import copy
import tempfile
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torchrl.data import LazyMemmapStorage, ReplayBuffer
from torchrl.trainers import ReplayBufferTrainer

from torchrl_devicefix.placement.host_state import copy_state


@contextlib.contextmanager
def undone_on_error(components: Iterable[Any]) -> Iterator[None]:
    """Put the components back as they were if the block raises."""
    undo: list[Callable[[], None]] = []
    folders = contextlib.ExitStack()
    for component in {id(component): component for component in components}.values():
        # One that cannot give its state now, such as a stepper in mid-accumulation, may still be able to load one.
        with contextlib.suppress(Exception):
            undo.append(_way_back(component, folders))
    try:
        yield
    except BaseException:
        for restore in undo:
            with contextlib.suppress(Exception):  # the others must be restored, and the first error is the cause
                restore()
        raise
    finally:
        folders.close()


def _way_back(component: Any, folders: contextlib.ExitStack) -> Callable[[], None]:
    buffer = component.replay_buffer if isinstance(component, ReplayBufferTrainer) else component
    if isinstance(buffer, ReplayBuffer) and getattr(buffer.storage, "initialized", True) is False:
        return _way_back_to_empty(buffer)
    if isinstance(buffer, ReplayBuffer) and isinstance(buffer.storage, LazyMemmapStorage):  # may not fit in memory
        buffer.dumps(folder := folders.enter_context(tempfile.TemporaryDirectory()))
        return lambda: buffer.loads(folder)
    state = copy_state(component.state_dict())
    return lambda: component.load_state_dict(state)


def _way_back_to_empty(buffer: Any) -> Callable[[], None]:
    """No state makes a lazy storage forget its layout."""
    storage, state = buffer.storage, copy.deepcopy(buffer.state_dict())
    attributes = dict(vars(storage))

    def restore() -> None:
        vars(storage).update(attributes)
        storage._len = 0  # it lives in shared memory
        buffer.load_state_dict(state)
        vars(storage).update(attributes)

    return restore
