"""Two data sets ignore ``split_trajs=True`` in the run that downloads them."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from tensordict import TensorDictBase
from torchrl.collectors.utils import split_trajectories
from torchrl.data import datasets as stock

from torchrl_devicefix.swap import Fix, Upstream, changed_results, fix

FIX = Fix(
    "datasets.splits",
    "RobosetExperienceReplay and VD4RLExperienceReplay ignore split_trajs=True when they download.",
    remedy="They hold one padded trajectory a row, as documented.",
    after="torchrl.data.datasets.vd4rl",
)
_SUFFIX = "_split"  # of the folder of a split data set


class _Roboset(stock.RobosetExperienceReplay):
    @fix(FIX)
    def _download_and_preproc(self, upstream: Upstream) -> TensorDictBase:
        rows = upstream()
        if not self.split_trajs:
            return rows
        changed_results(FIX)
        return self._make_split()


class _VD4RL(stock.VD4RLExperienceReplay):
    @fix(FIX)
    def _download_and_preproc(cls, upstream: Upstream, dataset_id: str, data_path: Any, num_workers: int) -> Any:
        folder = Path(data_path)
        if folder.name != Path(dataset_id).name + _SUFFIX:
            return upstream(dataset_id, data_path, num_workers)
        rows = upstream(dataset_id, folder.with_name(Path(dataset_id).name), num_workers)
        changed_results(FIX)
        return split_trajectories(rows).memmap_(folder)
