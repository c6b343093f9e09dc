"""The Atari data set reads a batch file by file, and gives it in that order."""

from __future__ import annotations

from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.data.datasets import atari_dqn as stock

from torchrl_devicefix.swap import Fix, Upstream, changed_results, fix

FIX = Fix(
    "datasets.atari_order",
    "AtariDQNExperienceReplay sorts a batch by file, so rows do not match their indices or priority weights.",
    remedy="Rows come in the order of their indices.",
    after="torchrl.data.datasets.atari_dqn",
)


class _Storage(stock._AtariStorage):
    @fix(FIX)
    def _read_from_splits(self, upstream: Upstream, item: Any) -> TensorDictBase:
        rows, index = upstream(item), torch.as_tensor(item)
        if not index.ndim:
            return rows
        files = torch.bucketize(index.contiguous(), self.frames_per_split[1:, 1].contiguous(), right=True)
        if not (files.diff() < 0).any():
            return rows
        changed_results(FIX)
        return rows[files.argsort(stable=True).argsort()]
