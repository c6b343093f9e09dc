"""Finding the files of a checkpoint that are missing, cut short or left over."""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Collection, Iterable
from pathlib import Path

import torch

from torchrl_devicefix.state.scalars import dtype_named


def stale_entries(stage: Path, folder: Path) -> list[str]:
    """What earlier tensordicts may have left in ``folder`` that a load would take for part of those in ``stage``."""
    stale = []
    for level in (index.parent.relative_to(stage) for index in stage.rglob("meta.json")):
        stale.append(level / "other.pickle")
        if (stage / level / "0" / "meta.json").exists():  # a stack, whose members are read up to the first gap
            count = next(number for number in itertools.count() if not (stage / level / str(number)).exists())
            beyond = (level / str(number) for number in itertools.count(count))
            stale += itertools.takewhile(lambda member: (folder / member / "meta.json").exists(), beyond)
    return [entry.as_posix() for entry in stale]


def check_complete(path: str | Path, components: Collection[str] | None = None) -> None:
    """Raise ``CheckpointError`` if a file of a checkpoint folder, or of these components in it, is missing or short.

    An archive has checksums.
    """
    from torchrl.checkpoint import Checkpoint, CheckpointError  # a buffer's dumps do without it and its fixes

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
