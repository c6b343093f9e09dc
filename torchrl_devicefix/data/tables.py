"""The rows of a tensor storage: a tensor, a tensordict or a pytree, whose first dimension counts them."""

from __future__ import annotations

import contextlib
import math
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from tensordict import (
    LazyStackedTensorDict,
    MemoryMappedTensor,
    TensorDict,
    TensorDictBase,
    is_tensor_collection,
    is_tensorclass,
)
from tensordict.utils import is_non_tensor
from torch.utils._pytree import tree_map
from torchrl.data import LazyMemmapStorage

from torchrl_devicefix.data import raw_files
from torchrl_devicefix.data.layout import Layout, layout_of
from torchrl_devicefix.data.row_backups import back_up
from torchrl_devicefix.state.stateful import guard_attributes, guard_contents
from torchrl_devicefix.state.transaction import on_failure, on_success, transaction
from torchrl_devicefix.swap.steering import shadowed

Key = tuple[Any, ...]
_PLAIN_TENSORS = (torch.Tensor, MemoryMappedTensor)


def leaves(table: Any, key: Key = ()) -> Iterator[tuple[Key, Any]]:
    """The tensors, the entries that are no tensors, and any stack whose members are the rows themselves."""
    if is_tensorclass(table) and not is_non_tensor(table):
        table = table._tensordict
    branches: Any
    if isinstance(table, LazyStackedTensorDict):
        branches = None if is_non_tensor(table) or table.stack_dim == 0 else enumerate(table.tensordicts)
    elif isinstance(table, TensorDict | dict):
        branches = table.items()
    else:
        branches = enumerate(table) if isinstance(table, list | tuple) else None
    if branches is None:
        yield key, table
    for name, branch in branches or ():
        yield from leaves(branch, (*key, str(name)))


def tensors(table: Any) -> dict[Key, torch.Tensor]:
    return {key: leaf for key, leaf in leaves(table) if isinstance(leaf, torch.Tensor)}


def is_regular(table: Any) -> bool:
    """Whether each tensor has its rows one after another. Other storages are left to torchrl."""
    return all(
        (type(leaf) in _PLAIN_TENSORS and leaf.layout is torch.strided and not leaf.is_nested and leaf.ndim > 0)
        or is_non_tensor(leaf)
        for _, leaf in leaves(table)
    )


def has_lazy_stack(table: Any) -> bool:
    if not is_tensor_collection(table) or is_non_tensor(table):
        return False
    return isinstance(table, LazyStackedTensorDict) or any(map(has_lazy_stack, table.values()))


def pick(table: Any, index: int | slice) -> Any:
    return table[index] if is_tensor_collection(table) else tree_map(lambda leaf: leaf[index], table)


def shape_of(table: Any) -> torch.Size:
    return table.shape if is_tensor_collection(table) else next(iter(tensors(table).values())).shape


def held_rows(storage: Any) -> int:
    return storage._len_along_dim0 if storage.initialized else 0


def load_table(storage: Any, table: Any, length: int, in_files: bool = False) -> None:
    """Make the first ``length`` entries of ``table`` the contents of a storage. ``None`` is a table without rows."""
    layout = layout_of(storage)
    with transaction():
        held = held_rows(storage)
        guard_layout(storage)
        if table is None or not shape_of(table)[0]:
            if length:
                raise ValueError(f"The replay buffer's state is truncated: it has none of its {length} entries.")
            layout.rows = 0
        else:
            write = _prepare(storage, table, length, layout, in_files)
            if _guard_first_rows(storage._storage, min(held, layout.rows or 0)):
                write()
            else:  # with no way back, they are the last thing that a load changes
                on_success(write)
                on_success(storage._bump_mutation_revision)
        storage._len = length
        storage._bump_mutation_revision()


def _prepare(storage: Any, table: Any, length: int, layout: Layout, in_files: bool) -> Callable[[], None]:
    """Check all that can go wrong, and return the function that writes the rows."""
    shape = shape_of(table)
    width = math.prod(shape[1 : storage.ndim])
    rows = -(length // -width)
    if len(shape) < storage.ndim or not 0 <= rows <= shape[0]:
        raise ValueError(f"The saved rows have the shape {list(shape)}, which does not hold {length} entries.")
    capacity = shape_of(storage._storage)[0] if storage.initialized else -(storage.max_size // -width)
    layout.settle(rows, shape[0], capacity)
    if is_new := not storage.initialized:
        _allocate(storage, pick(table, 0))
    pairs = list(_paired(storage._storage, table, rows))
    files = contextlib.ExitStack()
    on_failure(files.close)
    # Opened now, because an archive's files are deleted before an outer transaction ends.
    sources = [
        files.enter_context(raw_files.opened(saved)) if in_files and saved.numel() else None for _, saved in pairs
    ]

    def write() -> None:
        others = _non_tensors(table)
        with files, torch.no_grad():
            for saved_rows, slots in layout.runs():
                for (own, saved), file in zip(pairs, sources, strict=True):
                    if file is None:
                        own[slots].copy_(saved[saved_rows])
                    else:
                        if is_new and own.is_cpu and type(own) is torch.Tensor:
                            own[slots].zero_()  # torch's threads fault new pages in sooner than one read does
                        raw_files.read_rows(file, saved, saved_rows.start, own[slots])
                if others is not None:
                    _write_non_tensors(storage._storage, others[saved_rows], slots)

    return write


def _allocate(storage: Any, row: Any) -> None:
    if storage.device == "auto":
        storage.device = next(iter(tensors(row).values()), torch.empty(0)).device
    if not isinstance(storage, LazyMemmapStorage) or storage.scratch_dir is None or storage.shared_init:
        return storage._init(row)
    folder = Path(storage.scratch_dir)
    if not storage.existsok and any(folder.rglob("*.memmap")):
        folder = Path(tempfile.mkdtemp(prefix="loaded-", dir=folder))
        warnings.warn(
            f"{storage.scratch_dir} holds the files of another storage, so the loaded rows go to {folder}. "
            "Pass existsok=True to overwrite them instead.",
            stacklevel=2,
        )
    on_failure(_remove_new_files, folder, set(folder.rglob("*")))
    with shadowed(storage, scratch_dir=f"{folder}/"):
        return storage._init(row)


def _remove_new_files(folder: Path, before: set[Path]) -> None:
    for file in sorted(set(folder.rglob("*")) - before, reverse=True):
        file.rmdir() if file.is_dir() else file.unlink()


def _paired(own_table: Any, table: Any, rows: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Each tensor of the storage with the saved one."""
    saved = tensors(table)
    spelt = {".".join(key): key for key in saved}  # a state dict does not tell a dot in a name from nesting
    own = {key if key in saved else spelt.get(".".join(key), key): leaf for key, leaf in tensors(own_table).items()}
    extra, missing = saved.keys() - own.keys(), own.keys() - saved.keys()
    if extra and missing:
        raise ValueError(f"The saved replay buffer holds {_names(saved)}, and this storage {_names(own)}.")
    if missing and rows:
        warnings.warn(f"The saved replay buffer lacks {_names(missing)}, which keeps its old values.", stacklevel=2)
    if extra and isinstance(own_table, TensorDict) and not own_table.is_locked:  # as a write would add or ignore them
        on_failure(_drop_new_keys, own_table, set(own_table.keys(True)))
        for key in extra:
            blank = torch.zeros(len(own_table), *saved[key].shape[1:], dtype=saved[key].dtype, device=own_table.device)
            own[key] = own_table.set(key, blank).get(key)
    for key in own.keys() & saved.keys():
        if own[key].shape[1:] != saved[key].shape[1:] or len(saved[key]) < rows:
            raise ValueError(
                f"The saved {_names([key])} has the shape {list(saved[key].shape)}, "
                f"which does not fit this storage's {list(own[key].shape)}."
            )
        yield own[key], saved[key]


def _drop_new_keys(table: TensorDictBase, before: set[Any]) -> None:
    table.exclude(*(set(table.keys(True)) - before), inplace=True)


def _non_tensors(table: Any) -> TensorDictBase | None:
    if not is_tensor_collection(table):
        return None
    table = table._tensordict if is_tensorclass(table) else table
    keys = [key for key, leaf in leaves(table) if key and is_non_tensor(leaf) and table.get(key, None) is not None]
    return table.select(*keys) if keys else None


def _write_non_tensors(own: Any, values: TensorDictBase, slots: slice) -> None:
    if is_tensor_collection(own):
        own = own._tensordict if is_tensorclass(own) else own
        own[torch.arange(slots.start, slots.stop)] = (
            values.select(*own.keys(), strict=False) if own.is_locked else values
        )


def _names(keys: Any) -> str:
    return ", ".join(sorted(repr(".".join(key)) if key else "tensor" for key in keys))


def guard_rows(storage: Any) -> None:
    """Before other code than ``load_table`` writes into a storage."""
    guard_layout(storage)
    if not (rows := held_rows(storage)):
        return
    if isinstance(storage._storage, TensorDict) and not storage._storage.is_locked:
        on_failure(_drop_new_keys, storage._storage, set(storage._storage.keys(True)))
    _guard_first_rows(storage._storage, rows)


def _guard_first_rows(table: Any, rows: int) -> bool:
    if rows and (others := _non_tensors(table)) is not None:
        on_failure(_write_non_tensors, table, others[:rows].copy(), slice(0, rows))
    return back_up([leaf.detach()[:rows] for leaf in tensors(table).values() if is_regular(leaf)])


def guard_layout(storage: Any) -> None:
    guard_attributes(storage, "_storage", "initialized", "device", "max_size", "_total_shape_value", "_len_value")
    guard_contents(vars(storage).get("_len_value"))
