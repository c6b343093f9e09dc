"""The steps of one env as a rollout. Flat steps are kept as dicts, and each check is made once for a whole column."""

from __future__ import annotations

import contextlib
from operator import is_, itemgetter
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from torchrl_devicefix.envs.stepping.transitions import assembled, step_copy

_TENSORS = {Tensor}
_Row = dict[str, Any]


class Steps:
    """Shallow copies of stepped tensordicts."""

    def __init__(self, device: torch.device | None) -> None:
        self._device = device
        self._kept: list[Any] = []

    def add(self, step: Any) -> None:
        if type(step) is TensorDict and step._device == self._device and not step._batch_size:
            row = step._tensordict.copy()
            key, after = row.popitem()
            is_plain = (
                key == "next" and type(after) is TensorDict and after._device == self._device and not after._batch_size
            )
            if is_plain and {*map(type, row.values()), *map(type, after._tensordict.values())} == _TENSORS:
                return self._kept.append((row, after._tensordict.copy()))
        self._kept.append(step_copy(step))

    def stacked(self) -> TensorDictBase:
        """What ``maybe_dense_stack`` gives, which also gets all steps that are unusual."""
        if set(map(type, self._kept)) == {tuple}:
            with contextlib.suppress(KeyError, RuntimeError):
                return self._assembled(*_columns(*zip(*self._kept, strict=True)), len(self._kept))
        steps = [self._assembled(*step) if type(step) is tuple else step for step in self._kept]
        return TensorDict.maybe_dense_stack(steps)

    def _assembled(self, inputs: _Row, outputs: _Row, *shape: int) -> TensorDict:
        size = torch.Size(shape)
        return assembled(inputs | {"next": assembled(outputs, self._device, size)}, self._device, size)


def _columns(inputs: tuple[_Row, ...], outputs: tuple[_Row, ...]) -> tuple[_Row, _Row]:
    before, after = _transposed(inputs), _transposed(outputs)
    stacked_before, stacked_after = {}, {key: _stacked(column) for key, column in after.items()}
    for key, column in before.items():
        known: Any = stacked_after.get(key)
        # Each step starts from the very tensors that the last one gave, unless the policy has replaced them.
        is_shifted = known is not None and len(column) > 1 and all(map(is_, column[1:], after[key]))
        if is_shifted and known.ndim < 3 and known.dtype is column[-1].dtype and not known.requires_grad:
            stacked_before[key] = torch.cat([column[0][None], known[:-1]])
        else:
            stacked_before[key] = _stacked(column)
    return stacked_before, stacked_after


def _transposed(rows: tuple[_Row, ...]) -> dict[str, list[Tensor]]:
    """Raises a KeyError if the rows differ in their keys."""
    return {key: list(map(itemgetter(key), rows)) for key in max(rows, key=len)}


def _stacked(column: list[Tensor]) -> Tensor:
    first = column[0]
    if first.is_nested:
        raise RuntimeError("tensordict stacks these itself")
    if first.ndim == 1 and len(first) and len(set(map(Tensor.numel, column))) == 1:  # cat skips empty ones
        joined = torch.cat(column)  # torch.stack would first make a view of each
        if not joined.requires_grad:
            return joined.resize_(len(column), len(first))
    return torch.stack(column)
