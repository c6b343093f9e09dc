"""Reading chosen rows of a tensor storage in one pass over its tensors."""

from __future__ import annotations

from typing import Any

import torch
from tensordict import MemoryMappedTensor, TensorDict
from torch import Tensor

_MOST_LISTED = 16  # beyond this many, torch finds the extremes of an index sooner than Python does


def gathered(rows: Any, index: Any, length: int) -> Any:
    """``rows[:length][index]``. ``None`` unless both are made of plain tensors, and where that raises."""
    parts = index if type(index) is tuple else (index,)
    for part in parts:
        if type(part) is not Tensor or part.dtype is not torch.int64 or part.ndim != 1 or part.shape != parts[0].shape:
            return None
    if not parts:
        return None
    first = parts[0]
    try:
        # The quicker operators know neither negative indices nor where the filled part ends.
        column = first.unsqueeze(1) if len(parts) == 1 and first.is_cpu and _is_within(first, length) else None
        return _gather({"": rows}, parts, column, length, first.shape)[""]
    except (RuntimeError, IndexError):
        return None


def _is_within(index: Tensor, length: int) -> bool:
    values: Any = index.tolist() if index.numel() <= _MOST_LISTED else [own.tolist() for own in index.aminmax()]
    return bool(values) and min(values) >= 0 and max(values) < length


def _gather(entries: Any, parts: tuple[Tensor, ...], column: Tensor | None, length: int, count: torch.Size) -> Any:
    batch, dims = {}, len(parts)
    for key, rows in entries.items():
        kind = type(rows)
        if kind is Tensor or kind is MemoryMappedTensor:
            # The quicker operators would give other strides, or sum a gradient in another order.
            if column is None or not rows.is_contiguous() or rows.requires_grad or not rows.is_cpu:
                batch[key] = rows.narrow(0, 0, length)[parts]
            elif len(shape := rows.shape) == 2 and shape[1] == 1:  # as flags and rewards are
                batch[key] = torch.take(rows, column)
            else:
                batch[key] = torch.index_select(rows, 0, parts[0])
        elif kind is TensorDict and not rows._td_dim_names and len(shape := rows._batch_size) >= dims:
            nested = _gather(rows._tensordict, parts, column, length, count)
            shape = count + shape[dims:] if len(shape) > dims else count
            batch[key] = TensorDict._new_unsafe(nested, shape, rows._device, nested=False)
        else:
            raise NotImplementedError(kind)
    return batch
