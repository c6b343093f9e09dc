"""``MinariExperienceReplay`` fills a tensordict in memory, and then writes an empty one of that shape to disk."""

from __future__ import annotations

from typing import Any, cast
from unittest import mock

import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.data.datasets import minari_data as stock

from torchrl_devicefix.swap import Fix, Upstream, changed_results, fix
from torchrl_devicefix.swap.overrides import add_function

FIX = Fix(
    "datasets.minari",
    "MinariExperienceReplay holds only zeros, and fails on a data set of one episode.",
    remedy="It holds the data set's values, and refuses a folder of zeros that stock has left.",
    after="torchrl.data.datasets.minari_data",
)


class _Minari(stock.MinariExperienceReplay):
    @fix(FIX)
    def _download_and_preproc(self, upstream: Upstream) -> TensorDictBase:
        # The filled tensordict is a local variable of one long method, and this call is the only place where it shows.
        def keep_values(data: TensorDict, prefix: Any = None, *args: Any, **kwargs: Any) -> Any:
            write = TensorDictBase.memmap if prefix == self.data_path_root else TensorDictBase.memmap_like
            return write(data, prefix, *args, **kwargs)

        changed_results(FIX)
        with mock.patch.object(TensorDict, "memmap_like", keep_values):
            return upstream()

    @fix(FIX)
    def _load(self, upstream: Upstream) -> TensorDictBase:
        _refuse_zeros(self)
        changed_results(FIX)  # stock would have written zeros
        return upstream()

    @fix(FIX)
    def _make_split(self, upstream: Upstream) -> TensorDictBase:
        _refuse_zeros(self)
        return upstream()


def _highest(*numbers: int) -> int:
    """Upstream logs ``max(*episode_numbers)``, which the builtin refuses for a single number."""
    return max(numbers)


add_function(FIX, "max", cast(Any, stock), _highest)


def _refuse_zeros(dataset: Any) -> None:
    if not dataset.data_path_root.is_dir():
        return
    rows = TensorDict.load_memmap(dataset.data_path_root)
    leaves = (leaf for leaf in rows.values(True, True) if isinstance(leaf, torch.Tensor))
    if not rows["next", "done"].any() and not any(leaf.any() for leaf in leaves):
        raise RuntimeError(
            f"The data set in {dataset.data_path_root} holds only zeros, as torchrl 0.15 writes it without "
            "torchrl_devicefix. Convert it again with download='force' or load_from_local_minari=True."
        )
