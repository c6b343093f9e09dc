"""The state of writers."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torchrl import data

from torchrl_devicefix.data import raw_files
from torchrl_devicefix.data.layout import STATE
from torchrl_devicefix.state.scalars import dtype_named
from torchrl_devicefix.swap import Upstream, fix
from torchrl_devicefix.swap.steering import shadowed

_RANKS = "_current_top_values"
_NOT_RANKED = "The saved replay buffer has no ranks, which a TensorDictMaxValueWriter needs."


class SavedRoundRobinWriter(data.RoundRobinWriter):
    @fix(STATE)
    def loads(self, upstream: Upstream, path: str | Path) -> None:
        metadata = json.loads((Path(path) / "metadata.json").read_text())
        if shape := metadata.get("generation_shape"):
            dtype = dtype_named(metadata["generation_dtype"])
            raw_files.check_dump(Path(path) / "generation.memmap", shape, dtype)
        upstream(path)


class SavedMaxValueWriter(data.TensorDictMaxValueWriter):
    _rank_key: Any

    @fix(STATE)
    def state_dict(self, upstream: Upstream) -> dict[str, Any]:
        return {"_cursor": self._cursor, "_write_count": self._write_count, _RANKS: _ranks(self)}

    @fix(STATE)
    def load_state_dict(self, upstream: Upstream, state_dict: Mapping[str, Any]) -> None:
        if _RANKS not in state_dict:
            raise ValueError(_NOT_RANKED)
        ranks, count = [(rank, int(slot)) for rank, slot in state_dict[_RANKS].tolist()], state_dict["_write_count"]
        self._cursor, self._write_count, self._current_top_values = state_dict["_cursor"], count, ranks
        _fit(self)

    @fix(STATE)
    def dumps(self, upstream: Upstream, path: str | Path) -> None:
        with shadowed(self, _current_top_values=_ranks(self)):  # upstream would round ranks and slots to float32
            upstream(path)

    @fix(STATE)
    def loads(self, upstream: Upstream, path: str | Path) -> None:
        metadata = json.loads((Path(path) / "metadata.json").read_text())
        if "rank_key" not in metadata:
            raise ValueError(_NOT_RANKED)
        file = Path(path) / "current_top_values.memmap"
        raw_files.check_dump(file, metadata["shape"], dtype_named(metadata["dtype"]))
        upstream(path)
        if isinstance(self._rank_key, list):  # JSON makes one of a nested key
            self._rank_key = tuple(self._rank_key)
        _fit(self)


def _ranks(writer: Any) -> torch.Tensor:
    pairs = [(float(rank), slot) for rank, slot in writer._current_top_values]
    return torch.tensor(pairs, dtype=torch.float64, device="cpu").reshape(-1, 2)


def _fit(writer: Any) -> None:
    """The storage may have more room than the saved one."""
    if writer._storage is not None:
        writer._cursor = len(writer._current_top_values) % writer._storage.max_size
