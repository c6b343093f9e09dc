"""Prioritized samplers on a torch for which torchrl's extension was not compiled."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torchrl import data
from torchrl.data.replay_buffers.samplers import prioritized

from torchrl_devicefix.data.trees import MinTree, SumTree
from torchrl_devicefix.swap import Fix, Upstream, fix, fix_function

FIX = Fix(
    "buffers.segment_trees",
    "Prioritized replay buffers cannot be built on any torch but the one that torchrl was compiled for.",
    not_needed="swap.needs:compiled_trees",
    remedy="They work, and draw the same samples.",
)

_DTYPES: dict[Any, Any] = {
    **dict.fromkeys((torch.float32, torch.FloatType), np.float32),
    **dict.fromkeys((torch.float64, torch.DoubleTensor), np.float64),
}


class SamplerWithTrees(data.PrioritizedSampler):
    @fix(FIX)
    def _init(self, upstream: Upstream) -> None:
        if self.dtype not in _DTYPES:
            raise NotImplementedError(f"A PrioritizedSampler takes float32 or float64, and got {self.dtype}.")
        self._sum_tree, self._min_tree = (tree(self._max_capacity, _DTYPES[self.dtype]) for tree in (SumTree, MinTree))
        self._max_priority = None

    @fix(FIX)
    def _tree_device_from_storage(self, upstream: Upstream, storage: Any) -> None:
        """The trees stay on the host, wherever the rows are."""


@fix_function(FIX, "rl_warnings", prioritized)
def _warns_of_the_extension(upstream: Upstream) -> bool:
    """This module asks only before it says that prioritized buffers may not work."""
    return False
