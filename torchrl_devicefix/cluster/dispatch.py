"""The driver's side: sending the selection along with a worker's arguments, and reporting who could not take it."""

from __future__ import annotations

import operator
import pickle
from collections.abc import Callable, Mapping
from typing import Any

import cloudpickle

from torchrl_devicefix.cluster import arrival
from torchrl_devicefix.swap.catalogue import VERSION
from torchrl_devicefix.swap.steering import OnUnpickle
from torchrl_devicefix.swap.switchboard import selection

cloudpickle.register_pickle_by_value(arrival)


def pickled_call(function: Callable[..., object], *arguments: Any) -> bytes:
    """Bytes that ``pickle.loads`` turns into a call of a function of ``arrival``, for this process's fixes."""
    return cloudpickle.dumps(OnUnpickle(function, VERSION, selection(), *arguments))


class AfterFixes:
    """Stands for ``value`` in a pickle. The worker takes the fixes, or stops, and then unpickles ``value`` itself."""

    def __init__(self, value: Any, report_to: tuple[str, int] | None = None, rank: int | None = None) -> None:
        self._value, self._report = value, (report_to, rank)

    def __reduce__(self) -> tuple[Any, ...]:
        take_fixes = OnUnpickle(pickle.loads, pickled_call(arrival.take_fixes_or_stop, *self._report))
        return operator.getitem, ((take_fixes, self._value), 1)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """For executors that run a job in this process, with no pickle in between."""
        return self._value(*args, **kwargs)


def refusal(owner: object, problems: Mapping[str, str]) -> RuntimeError:
    """The error for workers, by name, that run without the driver's fixes."""
    listed = "".join(f"\n  {name} {problem}" for name, problem in problems.items())
    return RuntimeError(
        f"{type(owner).__name__} cannot give every worker the fixes of torchrl_devicefix {VERSION}:{listed}\n"
        f"Install version {VERSION} on every node, or call torchrl_devicefix.patch(skip='cluster') first to run "
        "the workers as they are."
    )
