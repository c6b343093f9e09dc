"""Rows to and from the files of a dump. Mapping those would count as memory, and a full disk would be a crash."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import torch

from torchrl_devicefix.state.files import shortfall

_CHUNK = 1 << 22


def write_rows(path: str | Path, tensor: torch.Tensor, rows: int) -> None:
    """The file is as long as the whole tensor. What lies past ``rows`` is a hole, which takes no disk space."""
    # In place, for whoever has mapped or linked it. Not emptied first, or ext4 would flush it when it is closed.
    with open(path, "r+b" if os.path.exists(path) else "wb") as file:
        append(file, tensor.detach()[:rows])
        file.truncate()
        file.truncate(tensor.numel() * tensor.itemsize)


def append(file: BinaryIO, rows: torch.Tensor) -> None:
    for chunk in _chunks(rows):
        file.write(_bytes_of(chunk.cpu().contiguous()))


def opened(mapped: Any) -> BinaryIO:
    return open(mapped.filename, "rb")


def read_rows(file: BinaryIO, saved: torch.Tensor, start: int, out: torch.Tensor) -> None:
    """Fill ``out`` with the rows from ``start`` on. ``saved`` gives the shape and the type of the file's tensor."""
    file.seek(start * math.prod(saved.shape[1:]) * saved.itemsize)
    read_next(file, saved.dtype, out)


def read_next(file: BinaryIO, dtype: torch.dtype, out: torch.Tensor) -> None:
    for chunk in _chunks(out.detach()):
        direct = chunk.is_cpu and chunk.is_contiguous() and chunk.dtype == dtype
        staged = chunk if direct else torch.empty(chunk.shape, dtype=dtype, device="cpu")
        if file.readinto(_bytes_of(staged)) != staged.numel() * staged.itemsize:  # type: ignore[attr-defined]
            raise ValueError(f"The replay buffer's dump is truncated: {file.name} is too short.")
        if not direct:
            chunk.copy_(staged)


def check_dump(path: Path, shape: Any, dtype: torch.dtype) -> None:
    if lack := shortfall(path, shape, dtype):
        raise ValueError(f"The replay buffer's dump is truncated: {lack}.")


def _chunks(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    if tensor.numel():
        yield from tensor.split(max(1, _CHUNK // (tensor[0].numel() * tensor.itemsize)))


def _bytes_of(tensor: torch.Tensor) -> Any:
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data
