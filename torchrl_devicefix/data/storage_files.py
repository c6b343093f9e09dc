"""Dumps of storages, in the layout that stock torchrl reads."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path
from typing import Any

import torch
from tensordict import MemoryMappedTensor, TensorDict, is_tensor_collection
from tensordict.utils import _encode_key_for_filesystem
from torch.utils._pytree import tree_leaves, tree_map_with_path, tree_structure, tree_unflatten
from torchrl import data
from torchrl.data.replay_buffers import utils

from torchrl_devicefix.data import raw_files, storages, tables
from torchrl_devicefix.data.layout import STATE, is_within_buffer
from torchrl_devicefix.state import encoding
from torchrl_devicefix.state.envelope import KEY
from torchrl_devicefix.state.scalars import dtype_named
from torchrl_devicefix.state.stateful import guard_attributes
from torchrl_devicefix.state.transaction import transaction
from torchrl_devicefix.swap import Upstream, fix, fix_function

METADATA = "storage_metadata.json"
ITEMS = "items.pt"
STRUCTURE = "structure.pt"


class TensorFiles(data.TensorStorageCheckpointer):
    @fix(STATE)
    def dumps(self, upstream: Upstream, storage: Any, path: str | Path) -> None:
        path = Path(path)
        if storage.initialized and (
            self._save_hooks or lives_in(storage, path) or not tables.is_regular(storage._storage)
        ):
            return upstream(storage, path)
        path.mkdir(exist_ok=True)
        table, rows, metadata = storage._storage, tables.held_rows(storage), {}
        is_pytree = storage.initialized and not is_tensor_collection(table)
        if is_pytree:
            metadata = _write_pytree(table, rows, path)
        elif storage.initialized:
            files = tables.tensors(table.memmap_like(path, copy_existing=True))
            for key, tensor in tables.tensors(table).items():
                if tensor.numel():
                    raw_files.write_rows(files[key].filename, tensor, rows)  # type: ignore[attr-defined]
        return self._write_metadata(path, metadata, is_pytree=is_pytree, length=len(storage))

    @fix(STATE)
    def loads(self, upstream: Upstream, storage: Any, path: str | Path) -> None:
        path = Path(path)
        if (path / ITEMS).exists():
            return storage.load_state_dict(_read_items(path))
        check_files(path)
        refuses = not (storage.initialized or is_within_buffer()) and _metadata(path)["is_pytree"]
        if not (self._load_hooks or refuses or lives_in(storage, path)):
            table, length = _mapped_table(path)
            if all(tables.is_regular(part) for part in (table, storage._storage) if part is not None):
                return tables.load_table(storage, table, length, in_files=True)
        with transaction():
            tables.guard_rows(storage) if not lives_in(storage, path) else tables.guard_layout(storage)
            return upstream(storage, path)


class OtherFormats(data.TensorStorage):
    @fix(STATE)
    def loads(self, upstream: Upstream, path: str | Path) -> None:
        with transaction():
            if type(self.checkpointer).loads is not data.TensorStorageCheckpointer.loads:  # HDF5, or the user's own
                tables.guard_rows(self)
            upstream(path)


class ListFiles(data.ListStorageCheckpointer):
    @fix(STATE)
    def dumps(upstream: Upstream, storage: Any, path: str | Path) -> None:  # type: ignore[misc]
        _write_items(storage, Path(path))

    @fix(STATE)
    def loads(upstream: Upstream, storage: Any, path: str | Path) -> None:  # type: ignore[misc]
        _load_as_items(storage, Path(path))


class CompressedFiles(data.CompressedListStorageCheckpointer):
    @fix(STATE)
    def dumps(self, upstream: Upstream, storage: Any, path: str | Path) -> None:
        (Path(path) / ITEMS).unlink(missing_ok=True)
        if storage._storage and KEY not in storage.state_dict():
            return upstream(storage, path)
        return _write_items(storage, Path(path))  # upstream cannot write it empty, nor with nested entries

    @fix(STATE)
    def loads(self, upstream: Upstream, storage: Any, path: str | Path) -> None:
        path = Path(path)
        if (path / ITEMS).exists() or (path / METADATA).exists():
            return _load_as_items(storage, path)
        check_files(path)
        with transaction():
            guard_attributes(storage, "_storage", "_metadata")
            upstream(storage, path)
            return storages.settle_compressed(storage)


@fix_function(STATE, "_roll_inplace", utils)
def _roll(
    upstream: Upstream, tensor: torch.Tensor, shift: int, out: torch.Tensor, *args: Any, **kwargs: Any
) -> torch.Tensor:
    """The flat formats cannot turn a ring by its whole length, as when its newest row is its last."""
    if shift == len(tensor) and not args and not kwargs:
        return out.copy_(tensor)
    return upstream(tensor, shift, out, *args, **kwargs)


def lives_in(storage: Any, folder: Path) -> bool:
    """Whether the rows are mapped from files under ``folder``, or will be."""
    if isinstance(storage, data.StorageEnsemble):
        return any(lives_in(member, folder) for member in storage._storages)
    if not isinstance(storage, data.TensorStorage):
        return False
    places = [getattr(leaf, "_filename", None) for leaf in tables.tensors(storage._storage).values()]
    places.append(getattr(storage, "scratch_dir", None) if not storage.initialized else None)
    return any(place and Path(place).resolve().is_relative_to(folder.resolve()) for place in places)


def _write_items(storage: Any, path: Path) -> None:
    path.mkdir(exist_ok=True)
    torch.save(storage.state_dict(), path / ITEMS)


def _read_items(path: Path) -> dict[str, Any]:
    # A list may hold any object, and torchrl unpickles other files of a dump too.
    return torch.load(path / ITEMS, map_location="cpu", weights_only=False, mmap=True)


def _load_as_items(storage: Any, path: Path) -> None:
    if (path / ITEMS).exists():
        storage.load_state_dict(_read_items(path))
    else:
        check_files(path)
        storages.load_rows_as_items(storage, *_mapped_table(path))


def _write_pytree(table: Any, rows: int, path: Path) -> dict[str, Any]:
    names = tree_map_with_path(lambda key, _: _file_name(key), table)
    metadata = {}
    for name, tensor in zip(tree_leaves(names), tree_leaves(table), strict=True):
        (file := path / f"{name}.memmap").parent.mkdir(parents=True, exist_ok=True)
        raw_files.write_rows(file, tensor, rows)
        metadata[name.replace("/", ".")] = {"dtype": str(tensor.dtype), "shape": list(tensor.shape)}
    torch.save(encoding.encode(names), path / STRUCTURE)
    return metadata


def _file_name(key: tuple[Any, ...]) -> str:
    """As torchrl names it. A step of the path has one field: a key, an index or an attribute's name."""
    return "/".join(str(*dataclasses.astuple(step)) for step in key) or utils.SINGLE_TENSOR_BUFFER_NAME


def _metadata(path: Path) -> dict[str, Any]:
    return json.loads((path / METADATA).read_text())


def _mapped_table(path: Path) -> tuple[Any, int]:
    """The saved rows, of which nothing is read yet, and the number of entries."""
    metadata = _metadata(path)
    if not metadata["len"]:
        return None, 0
    if not metadata["is_pytree"]:
        return TensorDict.load_memmap(path, allow_pickle=True), metadata["len"]

    def mapped(name: str) -> torch.Tensor:
        entry, file = metadata["metadata"][name.replace("/", ".")], path / f"{name}.memmap"
        raw_files.check_dump(file, entry["shape"], dtype := dtype_named(entry["dtype"]))
        return MemoryMappedTensor.from_filename(file, dtype, entry["shape"])

    if (path / STRUCTURE).exists():
        names = encoding.decode(torch.load(path / STRUCTURE, weights_only=True))
    else:
        names = _nested(list(metadata["metadata"]))
    return tree_unflatten(list(map(mapped, tree_leaves(names))), tree_structure(names)), metadata["len"]


def _nested(names: list[str], depth: int = 0) -> Any:
    """Stock torchrl saves only the dotted names of a pytree's tensors, so its tuples come back as lists."""
    if names == [utils.SINGLE_TENSOR_BUFFER_NAME] or names[0].count(".") < depth:
        return names[0].replace(".", "/")
    heads = dict.fromkeys(name.split(".")[depth] for name in names)
    branches = {head: _nested([name for name in names if name.split(".")[depth] == head], depth + 1) for head in heads}
    return list(branches.values()) if list(heads) == list(map(str, range(len(heads)))) else branches


def check_files(path: Path) -> None:
    """Check the tensordicts that are saved in or under ``path``."""
    for index in path.rglob("meta.json"):
        _check_level(index.parent, json.loads(index.read_text()))


def _check_level(path: Path, metadata: dict[str, Any]) -> None:
    entries = {name: entry for name, entry in metadata.items() if isinstance(entry, dict)}
    if not metadata.get("_type", "").endswith(".TensorDict'>"):  # the others' entries are not files
        return
    for name, entry in entries.items():
        stems = [_encode_key_for_filesystem(name, robust=True), name]
        if "type" in entry:
            if not any((path / stem / "meta.json").exists() for stem in stems):
                raise ValueError(f"The replay buffer's dump is incomplete: {path / stems[0]} is missing.")
        elif {"shape", "dtype"} <= entry.keys() and not entry.get("is_nested"):
            files = [path / f"{stem}.memmap" for stem in stems]
            file = next(filter(Path.exists, files), files[0])
            raw_files.check_dump(file, entry["shape"], dtype_named(entry["dtype"]))
