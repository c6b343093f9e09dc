"""Checkpoint folders: replacing their contents in one step, and finding files that are cut short."""

from __future__ import annotations

import contextlib
import json
import math
import os
import shutil
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

import torch
from filelock import FileLock
from torchrl.checkpoint import Checkpoint, CheckpointError

from torchrl_devicefix.state.scalars import dtype_named

_READY, _GONE = ".ready", ".gone"


@contextlib.contextmanager
def staged(folder: Path, outdated: Iterable[str] = ()) -> Iterator[Path]:
    """A place to write what ``folder`` is to hold, which is published unless the block raises."""
    stage = folder / ".stage" if folder.is_dir() else folder.with_name(f".{folder.name}.stage")
    shutil.rmtree(stage, ignore_errors=True)  # of a save that was killed
    try:
        yield stage
        publish(stage, folder, outdated)
    finally:
        shutil.rmtree(stage, ignore_errors=True)


def publish(stage: Path, folder: Path, outdated: Iterable[str] = ()) -> None:
    """Move the entries of ``stage`` into ``folder``. After a kill, ``settle`` leaves all of the old or all of the new.

    A folder that holds files cannot be replaced by one rename, and exchanging two needs a file system that can.
    The folder's other entries stay, except those named in ``outdated``.
    """
    if not folder.exists():
        stage.rename(folder)
        return
    settle(folder)
    for name in outdated:
        if not os.path.lexists(stage / name):
            (stage / f"{name}{_GONE}").touch()
    stage.rename(folder / _READY)  # from here on the new save counts
    settle(folder)


def settle(folder: Path) -> None:
    """Finish a ``publish`` that was interrupted, if there is one."""
    if not os.path.isdir(ready := folder / _READY):
        return
    with FileLock(ready / ".lock"):  # a reader in another process may be here too
        (replaced := ready / ".replaced").mkdir(exist_ok=True)
        for entry in sorted(entry for entry in ready.iterdir() if not entry.name.startswith(".")):
            target, gone = folder / entry.name.removesuffix(_GONE), entry.name.endswith(_GONE)
            if target.is_dir() or (gone and target.exists()):
                target.rename(replaced / target.name)
            entry.unlink() if gone else entry.replace(target)
    shutil.rmtree(ready, ignore_errors=True)


def check_complete(path: str | Path, components: Collection[str] | None = None) -> None:
    """Raise ``CheckpointError`` if a file of a checkpoint folder, or of these components in it, is missing or short.

    An archive has checksums.
    """
    if not (root := Path(path).expanduser()).is_dir():
        return
    folders = list(root.glob("[!.]*")) if components is None else []  # a hidden one is of a save that was killed
    for name, record in Checkpoint.manifest(root)["components"].items() if components else ():
        if name in (components or ()):
            folders.append(root / record["path"].replace("\\", "/"))
            for file in (folders[-1] / own.replace("\\", "/") for own in record["files"]):
                if not file.is_file():
                    raise CheckpointError(f"The checkpoint is incomplete: {file} is missing.")
    for index in (index for folder in folders for index in folder.rglob("meta.json")):
        try:
            entries = json.loads(index.read_text())
        except ValueError:  # a user's own file, or one that tensordict will refuse
            continue
        for name, entry in entries.items() if isinstance(entries, dict) else ():
            file = index.parent / f"{name}.memmap"
            is_tensor = isinstance(entry, dict) and not entry.get("is_nested") and {"shape", "dtype"} <= entry.keys()
            if is_tensor and file.is_file() and (lack := shortfall(file, entry["shape"], dtype_named(entry["dtype"]))):
                raise CheckpointError(f"The checkpoint is truncated: {lack}.")


def shortfall(file: Path, shape: Iterable[int], dtype: torch.dtype) -> str | None:
    """Mapping a short file would fill it up with zeros, and tensordict skips one that is missing."""
    needed, size = math.prod(shape) * dtype.itemsize, file.stat().st_size if file.exists() else 0
    return f"{file} has {size} of {needed} bytes" if size < needed else None
