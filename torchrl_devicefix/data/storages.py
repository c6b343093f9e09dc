"""State dicts of storages, and the loading of one kind of storage from another."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from tensordict import TensorDict, is_tensor_collection
from tensordict.utils import is_non_tensor
from torch.utils._pytree import tree_map
from torchrl import data
from torchrl.data.replay_buffers.storages.tensor import _flip_list

from torchrl_devicefix.data import tables
from torchrl_devicefix.data.layout import STATE, held_rows_only, is_within_buffer, layout_of
from torchrl_devicefix.devices.backends import is_accelerator, usable
from torchrl_devicefix.state import encoding, envelope
from torchrl_devicefix.state.envelope import KEY
from torchrl_devicefix.state.host_copies import without_devices
from torchrl_devicefix.state.stateful import guard_attributes
from torchrl_devicefix.state.transaction import transaction
from torchrl_devicefix.swap import Upstream, fix
from torchrl_devicefix.swap.steering import shadowed


def _table_state(self: Any, upstream: Upstream) -> dict[str, Any]:
    table = self._storage
    if table is None or not tables.is_regular(table):
        return upstream()
    bare = {"_storage": {}, "initialized": self.initialized, "_len": self._len}
    if held_rows_only.get():
        rows = tables.held_rows(self)
        return {**bare, KEY: envelope.stamp(table=rows and encoding.encode(tables.pick(table, slice(rows)), _alone))}
    try:
        state = upstream()
    except (TypeError, RuntimeError):  # a pytree, or a stack of tensordicts that differ
        if not is_within_buffer():
            raise
        state = bare
    keep: Any = torch.Tensor.detach
    if is_tensor_collection(table) and table.is_consolidated():  # torch.save refuses tensors of two types in one block
        keep = _alone
        state["_storage"].update({key: keep(value) for key, value in state["_storage"].items()})
    if not encoding.fits_a_state_dict(table):
        state[KEY] = envelope.stamp(table=encoding.encode(table, keep))
    if isinstance(state["_storage"], torch.Tensor):
        state["_storage"] = state["_storage"].detach()  # a memory-mapped one would be saved as its file's name
    return without_devices(state) if is_accelerator(getattr(table, "device", None)) else state


def _load_table_state(self: Any, upstream: Upstream, state_dict: Mapping[str, Any]) -> None:
    own = self._storage
    # Stock's state dict holds a lazy stack as if it were dense.
    if own is not None and (not tables.is_regular(own) or (KEY not in state_dict and tables.has_lazy_stack(own))):
        with transaction():
            tables.guard_rows(self)
            return upstream(state_dict)
    if "_len" not in state_dict:
        return load_items(self, _items_of(state_dict))
    table = _table_of(state_dict, self.ndim)
    if table is not None and not tables.is_regular(table):
        return upstream(state_dict)
    return tables.load_table(self, table, state_dict["_len"])


class SavedTensorStorage(data.TensorStorage):
    state_dict = fix(STATE)(_table_state)
    load_state_dict = fix(STATE)(_load_table_state)


class SavedMemmapStorage(data.LazyMemmapStorage):
    state_dict = fix(STATE)(_table_state)
    load_state_dict = fix(STATE)(_load_table_state)


class SavedListStorage(data.ListStorage):
    @fix(STATE)
    def state_dict(self, upstream: Upstream) -> dict[str, Any]:
        items = self._storage
        others = {str(slot): encoding.encode(item) for slot, item in enumerate(items) if not _is_simple(item)}
        with shadowed(self, _storage=[_stand_in(item) for item in items]):
            state = upstream()
        if others:
            state[KEY] = envelope.stamp(items=others)
        return state

    @fix(STATE)
    def load_state_dict(self, upstream: Upstream, state_dict: Mapping[str, Any]) -> None:
        if "_len" in state_dict:
            load_rows_as_items(self, _table_of(state_dict), state_dict["_len"])
        else:
            load_items(self, _items_of(state_dict))


class SavedCompressedStorage(data.CompressedListStorage):
    @fix(STATE)
    def state_dict(self, upstream: Upstream) -> dict[str, Any]:
        state = {name: list(entries) for name, entries in upstream().items()}
        state["_storage"] = tree_map(lambda item: item.detach() if torch.is_tensor(item) else item, state["_storage"])
        others = {}
        for slot, (item, about) in enumerate(zip(state["_storage"], state["_metadata"], strict=True)):
            kinds = {part["type"] for part in (about, *about.get("fields", {}).values())} if about else set()
            if kinds - {"tensor", "tensordict"} or is_tensor_collection(item):  # upstream keeps these as they came
                others[str(slot)] = encoding.encode((item, about))
                state["_storage"][slot] = state["_metadata"][slot] = None
        return {**state, KEY: envelope.stamp(items=others)} if others else state

    @fix(STATE)
    def load_state_dict(self, upstream: Upstream, state_dict: Mapping[str, Any]) -> None:
        if "_metadata" not in state_dict:
            return data.ListStorage.load_state_dict(self, state_dict)
        pairs = list(zip(state_dict["_storage"], state_dict["_metadata"], strict=True))
        for slot, code in _other_items(state_dict).items():
            pairs[int(slot)] = encoding.decode(code, usable)
        with transaction():
            guard_attributes(self, "_storage", "_metadata")
            upstream({"_storage": [pair[0] for pair in pairs], "_metadata": [pair[1] for pair in pairs]})
            return settle_compressed(self)


def settle_compressed(storage: Any) -> None:
    """Bring the entries that upstream has loaded into this storage's order and to its device."""

    def own(value: Any) -> Any:
        if isinstance(value, torch.device):
            return usable(value) if storage.device is None else torch.device(storage.device)
        return value

    storage._storage = _in_order(storage, storage._storage)
    storage._metadata = [tree_map(own, about) for about in _in_order(storage, storage._metadata, settled=True)]


def load_items(storage: Any, items: list[Any]) -> None:
    """Make separate entries the contents of a storage of any kind."""
    if isinstance(storage, data.TensorStorage):
        return tables.load_table(storage, _flip_list(items) if items else None, len(items))
    with transaction():
        guard_attributes(storage, "_storage", "_metadata")
        items = [storage._to_device(item) for item in _in_order(storage, items)]
        if isinstance(storage, data.CompressedListStorage):
            pairs = [storage._compress_item(item) for item in items]
            items, storage._metadata = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
        storage._storage = items
        storage._bump_mutation_revision()
    return None


def load_rows_as_items(storage: Any, table: Any, length: int) -> None:
    rows = (tables.pick(table, row) for row in range(length))
    load_items(storage, [encoding.decode(encoding.encode(row), usable) for row in rows])


def _in_order(storage: Any, items: list[Any], settled: bool = False) -> list[Any]:
    layout = layout_of(storage)
    if not settled:
        layout.settle(len(items), None, storage.max_size)
    return items[layout.shift :] + items[: layout.shift]


def _table_of(state: Mapping[str, Any], ndim: int = 1) -> Any:
    if KEY in state:
        table = encoding.decode(envelope.checked(state[KEY], "storage", "table") or None)
        return _with_edits(table, state.get("_storage"))
    saved = state["_storage"]
    if isinstance(saved, torch.Tensor):
        return saved
    if not isinstance(saved, dict):
        raise TypeError(f"Objects of type {type(saved)} are not supported by a storage's load_state_dict.")
    if not saved:
        return None
    table = TensorDict().load_state_dict(without_devices(saved), strict=False, assign=True)
    return table if table.ndim else table.auto_batch_size_(ndim)  # a plain copy of the dict loses the batch size


def _with_edits(table: Any, entries: Any) -> Any:
    """Stock's ``entries`` hold the table's tensors too, and a script may have replaced, added or removed some there."""
    if type(table) is not TensorDict or not isinstance(entries, dict) or not _nests_only_tensordicts(table):
        return table
    keys = {".".join(key): key for key, leaf in tables.tensors(table).items() if leaf.numel()}
    given = {name: value for name, value in entries.items() if torch.is_tensor(value) and value.numel()}
    if not given or any(isinstance(value, dict) for value in entries.values()):  # a format that has nested them
        return table
    table = table.exclude(*(key for name, key in keys.items() if name not in given))
    return table.update({keys.get(name, tuple(name.split("."))): value for name, value in given.items()})


def _nests_only_tensordicts(table: TensorDict) -> bool:
    return all(
        _nests_only_tensordicts(value) if type(value) is TensorDict else torch.is_tensor(value) or is_non_tensor(value)
        for value in table.values()
    )


def _items_of(state: Mapping[str, Any]) -> list[Any]:
    """Copies, so that the state can be loaded again."""
    if "_metadata" in state:
        raise ValueError("The saved replay buffer is compressed, so it loads only into a CompressedListStorage.")
    others, items = _other_items(state), []
    for slot, item in enumerate(state["_storage"]):
        if str(slot) in others:
            item = encoding.decode(others[str(slot)], usable)
        elif isinstance(item, dict):
            device = getattr(item, "_metadata", {}).get("", {}).get("device")
            item = TensorDict().load_state_dict(without_devices(item), strict=False, assign=True).clone()
            item = item if device is None else item.to(usable(device))
        elif isinstance(item, torch.Tensor):
            item = item.clone()
        items.append(item)
    return items


def _other_items(state: Mapping[str, Any]) -> Mapping[str, Any]:
    return envelope.checked(state[KEY], "storage", "items") if KEY in state else {}


def _is_simple(item: Any) -> bool:
    """A tensordict on an accelerator is not, because its state dict would name a device that others cannot read."""
    return encoding.fits_a_state_dict(item) and (isinstance(item, torch.Tensor) or not is_accelerator(item.device))


def _stand_in(item: Any) -> Any:
    """As much of an entry as stock torchrl can load."""
    if _is_simple(item):
        return item
    if is_tensor_collection(item):
        return None if _has_ragged_keys(item) else without_devices(item.state_dict())
    is_plain = all(map(torch.is_tensor, item.values())) if isinstance(item, dict) else type(item) in encoding.SCALARS
    return item if is_plain else None


def _has_ragged_keys(table: Any) -> bool:
    """Whether it stacks tensordicts that differ, which have no state dict."""
    try:
        table.state_dict()
    except RuntimeError:
        return True
    return False


def _alone(rows: torch.Tensor) -> torch.Tensor:
    """``torch.save`` writes all the memory that a view looks into. This tensor shares the rows and knows no more."""
    return torch.from_dlpack(rows.detach().cpu().contiguous())
