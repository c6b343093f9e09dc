"""Loads in workers, as a part of this process's transaction."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torchrl.envs import SerialEnv

from torchrl_devicefix.state.resume_warning import ResumeWarning
from torchrl_devicefix.state.transaction import Journal, on_failure, on_success, transaction
from torchrl_devicefix.workers.calls import call_in_workers, call_some

_R = TypeVar("_R")
_open_in_this_worker: list[Journal] = []


def load_in_workers(owner: Any, load: Callable[..., _R], arguments: Sequence[tuple[Any, ...]]) -> list[_R]:
    """Like ``call_in_workers``. They take turns, or one could back up shared tensors that are half loaded."""
    if isinstance(owner, SerialEnv):
        return call_in_workers(owner, load, arguments)
    results = []
    for index, own in enumerate(arguments):
        ((result, remarks),) = call_some(owner, _begin, {index: (load, own)})
        on_failure(call_some, owner, _finish, {index: (False,)})
        on_success(call_some, owner, _finish, {index: (True,)})
        results.append(result)
        for remark, is_of_the_resume in remarks:
            warnings.warn(remark, ResumeWarning if is_of_the_resume else UserWarning, stacklevel=2)
    return results


def _begin(worker: Any, load: Callable[..., Any], own: tuple[Any, ...]) -> tuple[Any, list[tuple[str, bool]]]:
    with warnings.catch_warnings(record=True) as remarks, transaction(left_open=True) as journal:
        warnings.simplefilter("always", UserWarning)
        result = load(worker, *own)
    _open_in_this_worker.append(journal)
    return result, [(str(remark.message), remark.category is ResumeWarning) for remark in remarks]


def _finish(_worker: Any, succeeded: bool) -> None:
    _open_in_this_worker.pop(0 if succeeded else -1).finish(succeeded)
