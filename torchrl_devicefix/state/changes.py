"""The difference between two trees of dicts, arrays and plain values, down to the elements of an array.

A *frozen* tree is a copy to compare with later. A *change* is one of the tuples below. *Marks* say which places of a
tree are meant: ``True`` for all, a dict for some entries, or a boolean array for some elements.
"""

from __future__ import annotations

import copy
import zlib
from collections import defaultdict, deque
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from torchrl_devicefix.state import codec

VALUE = "value"  # (VALUE, value)
ELEMENTS = "elements"  # (ELEMENTS, shape, flat indices, values)
ENTRIES = "entries"  # (ENTRIES, changes by key, the order of the keys if that is new)
GONE: Any = ("gone",)
Change = tuple[Any, ...] | None
# A larger value is known by its checksum alone. Textures and data sets are large, and hardly ever change.
_LARGEST_COPY = 1 << 20
_LARGEST_WRITTEN_COPY = 1 << 27
_LARGEST_RECORD = 32


def frozen(value: Any, with_checksums: bool = True, is_written: Callable[[Any], bool] | None = None) -> Any:
    """Without checksums, only a sample of a large array is compared. Values whose key ``is_written`` are copied."""
    if isinstance(value, dict) and not _is_table(value):
        copies = {key: frozen(item, with_checksums, is_written) for key, item in value.items()}
        for key, item in copies.items():
            if is_written and isinstance(item, SimpleNamespace) and is_written(key):
                data = value[key] if isinstance(value[key], np.ndarray) else codec.dumps(value[key])
                copies[key] = copy.copy(data) if _size(data) <= _LARGEST_WRITTEN_COPY else item
        twin = _like(value, copies)
        if isinstance(twin, defaultdict) and getattr(twin.default_factory, "__module__", None) != "builtins":
            twin.default_factory = None  # it need not pickle, and the env that keeps this copy may have to
        return twin
    data = _bytes_or_array(value)
    if _size(data) <= _LARGEST_COPY:
        return copy.copy(data)
    if not with_checksums:
        return SimpleNamespace(sample=_sample(data))
    if (
        data is value and value.dtype.kind in "biufc" and not value.flat[:: 1 << 10].any() and not value.any()
    ):  # a table that is yet to be filled
        return np.zeros(value.shape, value.dtype)
    return SimpleNamespace(checksum=_checksum(data))


def difference(old: Any, value: Any) -> Change:
    """What turns the frozen ``old`` into ``value``."""
    if isinstance(old, dict) and type(old) is type(value):
        changes = {key: difference(old[key], item) if key in old else (VALUE, item) for key, item in value.items()}
        changes = {key: change for key, change in changes.items() if change} | dict.fromkeys(old.keys() - value, GONE)
        order = None if list(old) == list(value) else list(value)
        return (ENTRIES, changes, order) if changes or order else None
    if isinstance(old, np.ndarray) and _are_alike(old, value):
        if old.tobytes() == value.tobytes():
            return None
        as_bytes = f"V{old.itemsize}"  # so that NaN equals itself
        indices = np.flatnonzero(np.ravel(old).view(as_bytes) != np.ravel(value).view(as_bytes))
        return (ELEMENTS, old.shape, indices, np.ravel(value)[indices])
    if isinstance(old, SimpleNamespace):
        known, read = (old.sample, _sample) if hasattr(old, "sample") else (old.checksum, _checksum)
        return None if known == read(_bytes_or_array(value)) else (VALUE, value)
    return None if isinstance(old, bytes) and old == codec.dumps(value) else (VALUE, value)


def changed(tree: Any, change: Change, is_frozen: bool = False, path: str = "") -> Any:
    """A tree with the change. It shares the rest with ``tree``, which stays as it is."""
    match change:
        case None:
            return tree
        case "value", value:
            return frozen(value) if is_frozen else value
        case "elements", shape, indices, values if isinstance(tree, np.ndarray) and tree.shape == shape:
            (array := tree.copy()).flat[indices] = values
            return array
        case "entries", changes, order if isinstance(tree, dict):
            entries = dict(tree)
            for key, own in changes.items():
                entries[key] = GONE if own == GONE else changed(tree.get(key), own, is_frozen, f"{path}.{key}")
            keys = dict.fromkeys([*(order or ()), *entries])
            return _like(tree, {key: entries[key] for key in keys if entries.get(key, GONE) is not GONE})
    if is_frozen:
        return tree
    raise ValueError(f"this env has nothing like its {path.lstrip('.').removeprefix('python.')}")


def marked(marks: Any, change: Change) -> Any:
    """``marks``, and the places that ``change`` touches."""
    match change:
        case None:
            return marks
        case "elements", shape, indices, _ if marks is None or getattr(marks, "shape", None) == shape:
            (mask := np.zeros(shape, bool)).flat[indices] = True
            return mask if marks is None else mask | marks
        case "entries", changes, _ if isinstance(marks, dict | None):
            return {**(marks or {}), **{key: marked((marks or {}).get(key), own) for key, own in changes.items()}}
    return True


def entries(change: Change) -> dict[Any, Any]:
    return change[1] if change and change[0] == ENTRIES else {}


def with_part(change: Change, place: tuple[Any, ...], own: Change) -> Change:
    """``change``, with ``own`` for what lies under these keys."""
    if not place:
        return own
    if change and change[0] != ENTRIES:  # all that is under it is saved already
        return change
    parts = {**entries(change), place[0]: with_part(entries(change).get(place[0]), place[1:], own)}
    return ENTRIES, {key: part for key, part in parts.items() if part}, change and change[2]


def reverted(value: Any, old: Any, marks: Any) -> Any:
    """``value``, with the marked places as they are in the frozen ``old``."""
    if marks is None or isinstance(old, SimpleNamespace):
        return value
    if isinstance(old, dict) and (marks is True or isinstance(marks, dict)):
        own = value if isinstance(value, dict) else {}
        entries = {
            key: reverted(own.get(key, GONE), old.get(key, GONE), True if marks is True else marks.get(key))
            for key in {**old, **own}
        }
        return _like(old, {key: item for key, item in entries.items() if item is not GONE})
    if isinstance(old, np.ndarray):
        by_element = isinstance(marks, np.ndarray) and _are_alike(old, value) and marks.shape == old.shape
        return np.where(marks, old, value) if by_element else old.copy()
    return codec.loads(old) if isinstance(old, bytes) else GONE if marks is True else value


def lost(value: Any, old: Any, marks: Any, change: Change, path: str = "") -> str | None:
    """A marked place that ``reverted`` cannot put back, for want of a copy, and that ``change`` does not replace."""
    if marks is None or change == GONE or (change and change[0] == VALUE):
        return None
    if isinstance(old, SimpleNamespace):
        return path.lstrip(".").removeprefix("python.") if difference(old, value) else None
    if not (isinstance(old, dict) and isinstance(value, dict)):
        return None
    inner = {key: marks.get(key) if isinstance(marks, dict) else marks for key in old if key in value}
    found = (lost(value[key], old[key], own, entries(change).get(key), f"{path}.{key}") for key, own in inner.items())
    return next(filter(None, found), None)


def has_more_items(tree: Any, limit: int) -> bool:
    pending = [tree]
    while pending and limit >= 0:
        if isinstance(node := pending.pop(), dict | list | tuple | deque):
            limit -= len(node)
            pending += node.values() if isinstance(node, dict) else node
    return limit < 0


def _is_table(mapping: dict[Any, Any]) -> bool:
    """Such as a grid world's transitions. It counts as one value, since going through its entries would be slow."""
    if len(mapping) <= _LARGEST_RECORD:
        return False
    if not isinstance(next(iter(mapping)), str):
        return True
    kinds = {item.dtype if isinstance(item, np.ndarray) else type(item) for item in mapping.values()}
    size = sum(getattr(item, "nbytes", 1 << 10) for item in mapping.values())  # a data set by name
    return len(kinds) == 1 and size > _LARGEST_COPY and not isinstance(next(iter(mapping.values())), dict)


def _bytes_or_array(value: Any) -> Any:
    if codec.is_tensor(value) and value.nbytes > _LARGEST_COPY:
        import torch

        return value.contiguous().view(torch.uint8).numpy()
    return value if isinstance(value, np.ndarray) else codec.dumps(value)


def _size(data: Any) -> int:
    return data.nbytes if isinstance(data, np.ndarray) else len(data)


def _like(mapping: dict[Any, Any], entries: dict[Any, Any]) -> dict[Any, Any]:
    if type(mapping) is dict:
        return entries
    (twin := copy.copy(mapping)).clear()
    twin.update(entries)
    return twin


def _are_alike(array: np.ndarray, value: Any) -> bool:
    return isinstance(value, np.ndarray) and (value.shape, value.dtype) == (array.shape, array.dtype)


def _checksum(data: Any) -> int:
    return zlib.crc32(data.ravel("K").view(np.uint8).data if isinstance(data, np.ndarray) else data)


def _sample(data: Any) -> int:
    return _checksum(data.flat[::1021] if isinstance(data, np.ndarray) else data)
