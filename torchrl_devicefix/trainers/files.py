"""Finds the truncated files of a checkpoint, which memory mapping would fill up with zeros."""

from __future__ import annotations

import json
import math
from pathlib import Path

import torch
from torchrl.checkpoint import Checkpoint, CheckpointError


def check_complete(path: str | Path) -> None:
    """Raise ``CheckpointError`` if a file of a checkpoint directory is missing or short. An archive has checksums."""
    root = Path(path).expanduser()
    if not root.is_dir():
        return
    if Checkpoint.is_checkpoint(root):
        for component in Checkpoint.manifest(root)["components"].values():
            for name in component["files"]:
                if not (file := root / f"{component['path']}/{name}".replace("\\", "/")).is_file():
                    raise CheckpointError(f"The checkpoint is incomplete: {file} is missing.")
    for index in root.rglob("meta.json"):
        try:
            entries = json.loads(index.read_text())
        except ValueError as error:
            raise CheckpointError(f"The checkpoint is truncated or damaged: {index} is not JSON.") from error
        for name, entry in entries.items():
            file = index.parent / f"{name}.memmap"
            if file.is_file() and file.stat().st_size < (size := _bytes_of(entry)):
                raise CheckpointError(f"The checkpoint is truncated: {file} has {file.stat().st_size} of {size} bytes.")


def _bytes_of(entry: object) -> int:
    if not isinstance(entry, dict) or entry.get("is_nested") or not {"shape", "dtype"} <= entry.keys():
        return 0
    return math.prod(entry["shape"]) * getattr(torch, entry["dtype"].removeprefix("torch.")).itemsize
