"""What a recording consists of."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch

# The memory of every tensor that was there before the call. Any two of them may overlap by the time of a replay.
OUTSIDE = object()
NO_ANSWER: Any = object()


@dataclasses.dataclass(eq=False)
class Value:
    """Stands for a tensor. Only those from outside the call and small constants are kept alive, in ``tensor``."""

    memory: object
    layout: tuple[Any, ...]
    tensor: torch.Tensor | None = None


@dataclasses.dataclass(eq=False)
class Step:
    """One call of torch's, with a ``Value`` in the place of each tensor.

    Attributes:
        results: A ``Value``, or a list of them with ``None`` for whatever is not a new tensor.
        operators: The operators that the call came to.
        written: The arguments that it changes in place.
        grad_mode: Whether gradients were on. ``None`` if no argument requires one.
        answer: What a call that reads data gave. The code has branched on it, so a replay must get the same.
        has_open_shape: The shape of a result depends on data.
        draws: The generators that it draws from, or their devices for the default ones.
    """

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: Any = None
    operators: list[Any] = dataclasses.field(default_factory=list)
    written: list[Value] = dataclasses.field(default_factory=list)
    grad_mode: bool | None = None
    answer: Any = NO_ANSWER
    has_open_shape: bool = False
    draws: list[Any] = dataclasses.field(default_factory=list)

    @property
    def reads(self) -> list[Value]:
        return list(found_in((self.args, self.kwargs), Value))

    @property
    def makes(self) -> list[Value]:
        return list(found_in(self.results, Value))


def found_in(nest: Any, kind: type) -> Iterator[Any]:
    if isinstance(nest, kind):
        yield nest
    elif isinstance(nest, tuple | list | dict | slice):
        for part in _parts(nest):
            yield from found_in(part, kind)


def replaced(nest: Any, kind: type, replace: Callable[[Any], Any]) -> Any:
    if isinstance(nest, kind):
        return replace(nest)
    if not isinstance(nest, tuple | list | dict | slice) or isinstance(nest, torch.Size):
        return nest
    parts = [replaced(part, kind, replace) for part in _parts(nest)]
    if isinstance(nest, dict):
        return dict(zip(nest, parts, strict=True))
    return slice(*parts) if isinstance(nest, slice) else parts if isinstance(nest, list) else tuple(parts)


def _parts(nest: Any) -> Any:
    if isinstance(nest, slice):
        return nest.start, nest.stop, nest.step
    return nest.values() if isinstance(nest, dict) else nest
