"""Segment trees in NumPy. They add in the order of torchrl's compiled ones, and so draw the same samples."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np
import torch

# A level of at most this many nodes is cheaper to work out whole than to pick from.
_NARROW = 2048


class SegmentTree:
    """Node 1 is the root, the children of node i are 2i and 2i + 1, and the leaves start at ``capacity``."""

    device = torch.device("cpu")
    combine: np.ufunc

    def __init__(self, size: int, dtype: Any, identity: float) -> None:
        self.size, self.identity_element = int(size), identity
        self._depth = self.size.bit_length()
        self.capacity = 1 << self._depth
        self._nodes = np.full(2 * self.capacity, identity, dtype)
        self._make_views()

    def _make_views(self) -> None:
        nodes = self._nodes
        self._leaves = nodes[self.capacity :]  # a storage with ndim > 1 may round its size up past the sampler's
        self._left, self._right = nodes[0::2], nodes[1::2]
        self._pairs = nodes.view(np.result_type(nodes.dtype, np.complex64))  # one lookup fetches both children
        widths = [1 << level for level in reversed(range(self._depth))]
        self._levels = [tuple(part[width : 2 * width] for part in (self._left, self._right, nodes)) for width in widths]

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("size", "identity_element", "_depth", "capacity", "_nodes")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._make_views()

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: Any) -> Any:
        return _like(index, self._leaves[_array(index)])

    def __setitem__(self, index: Any, value: Any) -> None:
        slots, values = _array(index).reshape(-1), _array(value).reshape(-1)
        self._leaves[slots] = values  # of a slot that comes twice, the last value stays
        nodes, pairs, combine = self._nodes, self._pairs, self.combine
        if len(slots) == 1:
            return self._mend_one(int(slots[0]) % self.capacity + self.capacity)
        wide = max(0, self._depth - max(_NARROW, 8 * len(slots)).bit_length())
        if wide:
            for parents in (slots % self.capacity + self.capacity) >> np.arange(1, wide + 1)[:, None]:
                children = pairs.take(parents)
                nodes[parents] = combine(children.real, children.imag)
        for level in self._levels[wide:]:
            combine(*level[:2], out=level[2])
        return None

    at, update = __getitem__, __setitem__

    def query(self, left: Any, right: Any) -> Any:
        """Combine the leaves from ``left`` up to, and without, ``right``."""
        if not isinstance(left, int | np.integer):
            pairs = np.broadcast(_array(left), _array(right))
            totals = np.array([self.query(*pair) for pair in pairs], self._nodes.dtype)
            return _like(left, totals.reshape(pairs.shape))
        nodes = self._nodes
        if left <= 0 and right >= self.size:
            return float(nodes[1])
        total, left, right = nodes[0], int(left) + self.capacity, int(right) + self.capacity  # node 0 is the identity
        while left < right:
            if left & 1:
                total = self._combine_two(total, nodes[left])
            if right & 1:
                total = self._combine_two(total, nodes[right - 1])
            left, right = (left + 1) >> 1, right >> 1
        return float(total)

    def _mend_one(self, node: int) -> None:
        nodes, combine = self._nodes, self._combine_two
        value = nodes[node]
        while node > 1:
            nodes[node >> 1] = value = combine(value, nodes[node ^ 1])
            node >>= 1

    _combine_two: Any


class SumTree(SegmentTree):
    combine = np.add
    _combine_two = staticmethod(operator.add)

    def __init__(self, size: int, dtype: Any) -> None:
        super().__init__(size, dtype, 0.0)

    def scan_lower_bound(self, value: Any) -> Any:
        """For each mass, the first slot up to which the leaves hold it, or ``size`` if they all do not."""
        mass = _array(value)
        rest = mass.astype(self._nodes.dtype).reshape(-1)
        beyond, nodes = rest > self._nodes[1], np.ones(len(rest), np.int64)
        for _ in range(self._depth):
            nodes += nodes
            left = self._nodes.take(nodes)
            turns = rest > left
            left *= turns
            rest -= left
            nodes += turns
        nodes -= self.capacity
        nodes[beyond] = self.size
        return _like(value, nodes.reshape(mass.shape))


class MinTree(SegmentTree):
    combine = np.minimum
    _combine_two = staticmethod(min)

    def __init__(self, size: int, dtype: Any) -> None:
        super().__init__(size, dtype, float(np.finfo(dtype).max))


def _array(value: Any) -> np.ndarray:
    return value.numpy(force=True) if isinstance(value, torch.Tensor) else np.asarray(value)


def _like(given: Any, result: Any) -> Any:
    """A tensor for a tensor, an array for an array, and a number for a number."""
    if isinstance(given, torch.Tensor):
        return torch.from_numpy(np.asarray(result))
    return result if np.ndim(given) else result.item()
