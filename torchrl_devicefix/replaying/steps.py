"""What a recording consists of."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

# The memory of every tensor that was there before the call. Any two of them may overlap by the time of a replay.
OUTSIDE = object()
NO_ANSWER: Any = object()


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    device: torch.device

    @property
    def extent(self) -> int:
        return 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True) if size)

    @property
    def bytes(self) -> int:
        return self.extent * self.dtype.itemsize

    def zeros(self) -> torch.Tensor:
        return torch.zeros(self.extent, dtype=self.dtype, device=self.device).as_strided(self.shape, self.strides)


def layout_of(tensor: torch.Tensor) -> Layout:
    return Layout(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()), tensor.dtype, tensor.device)


def share_memory(a: torch.Tensor, b: torch.Tensor) -> bool:
    return torch._C._is_alias_of(a, b)  # type: ignore[attr-defined]


def have_the_same_bits(a: torch.Tensor | None, b: torch.Tensor | None) -> bool:
    if a is None or b is None:
        return a is b
    if (a.shape, a.stride(), a.dtype, a.requires_grad) != (b.shape, b.stride(), b.dtype, b.requires_grad):
        return False
    return torch.equal(*(torch.cat([own.detach().flatten()]).view(torch.uint8) for own in (a, b)))


@dataclasses.dataclass(eq=False)
class Value:
    """Stands for a tensor. Only those from outside the call and small constants are kept alive, in ``tensor``.

    ``requires_grad`` is known once the tensor has been used, since autograd sets it after an operator has returned.
    """

    memory: object
    layout: Layout
    tensor: torch.Tensor | None = None
    requires_grad: bool = False
    is_alias: bool = False


@dataclasses.dataclass(eq=False)
class Step:
    """One call of torch's, with a ``Value`` in the place of each tensor.

    Attributes:
        results: A ``Value``, or a list of them with ``None`` for whatever is not a new tensor.
        operators: The operators that the call came to.
        inner: The steps that it came to, unless it is an operator itself.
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
    inner: list[Step] | None = None
    written: list[Value] = dataclasses.field(default_factory=list)
    grad_mode: bool | None = None
    answer: Any = NO_ANSWER
    has_open_shape: bool = False
    draws: list[Any] = dataclasses.field(default_factory=list)

    @property
    def autograd_function(self) -> type | None:
        """The class, if the step applies one."""
        holder = getattr(self.function, "__self__", None)
        return holder if isinstance(holder, type) and issubclass(holder, torch.autograd.Function) else None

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
