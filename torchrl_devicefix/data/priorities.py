"""The state of a prioritized sampler as tensors, which need no compiled class and fit any capacity."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torchrl import data

from torchrl_devicefix.data import raw_files
from torchrl_devicefix.data.layout import STATE, Layout
from torchrl_devicefix.state.scalars import dtype_named
from torchrl_devicefix.state.stateful import guard_contents
from torchrl_devicefix.state.transaction import transaction
from torchrl_devicefix.swap import Upstream, fix

_FILES = {"_sum_tree": "sumtree.memmap", "_min_tree": "mintree.memmap"}
_METADATA = "sampler_metadata.json"
_SETTINGS = ("_alpha", "_beta", "_eps")


class SavedPriorities(data.PrioritizedSampler):
    @fix(STATE)
    def state_dict(self, upstream: Upstream) -> dict[str, Any]:
        sums, minima = _leaves(self._sum_tree), _leaves(self._min_tree)
        count = _count_written(sums, minima)
        state = upstream() | {"_sum_tree": sums[:count].clone(), "_min_tree": minima[:count].clone()}
        state["_max_priority"] = tuple(map(_plain, state["_max_priority"]))
        return state | {name: _plain(state[name]) for name in _SETTINGS}

    @fix(STATE)
    def load_state_dict(self, upstream: Upstream, state_dict: Mapping[str, Any]) -> None:
        sums, minima = (_leaves(state_dict[name]) for name in _FILES)
        with transaction():
            guard_contents(vars(self))
            _plant(self, sums, minima)
            top = (_on(self.device, part) for part in state_dict["_max_priority"])
            trees = {name: getattr(self, name) for name in _FILES}
            upstream({**state_dict, **trees, "_max_priority": tuple(top)})
            self.__dict__.update(trees)  # upstream took copies, and a compiled tree's lacks the slots past its size

    @fix(STATE)
    def dumps(self, upstream: Upstream, path: str | Path) -> None:
        (path := Path(path)).mkdir(exist_ok=True)
        leaves = [_leaves(getattr(self, name)) for name in _FILES]
        count = max(self._max_capacity, _count_written(*leaves))  # a tree has slots past its size, which may be in use
        for file, values in zip(_FILES.values(), leaves, strict=True):
            raw_files.write_rows(path / file, values[:count].double(), count)
        metadata: dict[str, Any] = {name: float(getattr(self, name)) for name in (*_SETTINGS, "_max_capacity")}
        metadata["_max_priority"] = [None if part is None else float(part) for part in self._max_priority]
        metadata["_max_priority_dtype"] = str(getattr(self._max_priority[0], "dtype", torch.float32))
        (path / _METADATA).write_text(json.dumps({**metadata, "_schema_version": self._STATE_SCHEMA_VERSION}))

    @fix(STATE)
    def loads(self, upstream: Upstream, path: str | Path) -> None:
        state = json.loads((Path(path) / _METADATA).read_text())
        for name, file in _FILES.items():
            raw_files.check_dump(Path(path) / file, [int(state["_max_capacity"])], torch.float64)
            state[name] = torch.from_numpy(np.fromfile(Path(path) / file))
        value, slot = state["_max_priority"]
        if value is not None:
            dtype = dtype_named(state.get("_max_priority_dtype", str(self.dtype)))
            state["_max_priority"] = torch.tensor(value, dtype=dtype), None if slot is None else torch.tensor(int(slot))
        data.PrioritizedSampler.load_state_dict(self, state)


def reorder(sampler: Any, layout: Layout, width: int) -> None:
    value, slot = sampler._max_priority
    _plant(sampler, *(layout.reordered(_leaves(getattr(sampler, name)), width) for name in _FILES))
    sampler._max_priority = value, None if slot is None else layout.renumbered(slot, width)


def _plant(sampler: Any, sums: torch.Tensor, minima: torch.Tensor) -> None:
    """Give the sampler new trees of its own kind, size and device, with these leaves."""
    if sums.ndim != 1 or sums.shape != minima.shape:
        raise ValueError("The sampler's state is damaged: its two trees differ in size.")
    data.PrioritizedSampler._init(sampler)
    if (count := _count_written(sums, minima)) > sampler._sum_tree.capacity:
        raise ValueError(f"The saved sampler has {count} priorities, and this one room for {sampler._max_capacity}.")
    slots = _is_written(sums, minima).nonzero()[:, 0]
    for name, values in zip(_FILES, (sums, minima), strict=True):
        tree = getattr(sampler, name)
        device = getattr(tree, "device", "cpu")
        dtype = tree[torch.arange(2, device=device)].dtype  # a compiled tree takes a single slot for an int
        if len(slots):
            tree[slots.to(device)] = values[slots].to(device, dtype)


def _leaves(tree: Any) -> torch.Tensor:
    """Stock torchrl's state dict holds the trees themselves."""
    if not isinstance(tree, torch.Tensor):
        tree = tree[torch.arange(tree.capacity, device=getattr(tree, "device", "cpu"))]
    return tree.cpu()


def _is_written(sums: torch.Tensor, minima: torch.Tensor) -> torch.Tensor:
    return (sums != 0) | (minima == 0)


def _count_written(sums: torch.Tensor, minima: torch.Tensor) -> int:
    written = _is_written(sums, minima).numpy()
    return len(written) - int(written[::-1].argmax()) if written.any() else 0


def _plain(value: Any) -> Any:
    """A scheduler leaves NumPy numbers, which a plain ``torch.load`` refuses."""
    return value.item() if isinstance(value, np.generic) else _on(torch.device("cpu"), value)


def _on(device: torch.device, value: Any) -> Any:
    return value.to(device, copy=True) if isinstance(value, torch.Tensor) else value
