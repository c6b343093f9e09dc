"""Repeats this process's set-up in the processes that it starts with spawn or forkserver.

Both routes are private to ``multiprocessing``; ``tests/swap/test_workers.py`` pins them.
"""

from __future__ import annotations

import functools
import multiprocessing
from collections.abc import Callable
from multiprocessing import spawn
from typing import Any

from torchrl_devicefix.swap.catalogue import PACKAGE
from torchrl_devicefix.swap.steering import OnUnpickle

_set_ups: dict[Callable[..., object], Callable[[], tuple[Any, ...]]] = {}


def repeat_in_workers(set_up: Callable[..., object], arguments: Callable[[], tuple[Any, ...]] = tuple) -> None:
    """Have every worker call ``set_up(*arguments())``, with the arguments read when the worker starts.

    ``set_up`` must be importable and safe to call twice.
    """
    if not _set_ups:
        _hook_into_multiprocessing()
    _set_ups[set_up] = arguments


def _hook_into_multiprocessing() -> None:
    get_preparation_data = spawn.get_preparation_data

    # This arrives before the worker imports the main script again, whose top level may need the set-up.
    @functools.wraps(get_preparation_data)
    def with_set_ups(name: str) -> dict[str, Any]:
        data = get_preparation_data(name)
        data[PACKAGE] = (OnUnpickle(spawn.prepare, {"sys_path": data["sys_path"]}), _Token())
        return data

    spawn.get_preparation_data = with_set_ups
    # This arrives after it, and so overrules a patch() or unpatch() at that top level.
    multiprocessing.current_process()._config[PACKAGE] = _Token()  # type: ignore[attr-defined]


class _Token:
    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, ([OnUnpickle(set_up, *arguments()) for set_up, arguments in _set_ups.items()],)


def _arrive(_results: list[object]) -> _Token:
    """Leave a token in the worker, for the processes that it starts in turn."""
    return _Token()
