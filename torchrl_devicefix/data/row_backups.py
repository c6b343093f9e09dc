"""The rows that a load overwrites are kept in temporary files, since they may not fit in memory twice."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import BinaryIO

import torch

from torchrl_devicefix.data import raw_files
from torchrl_devicefix.state.transaction import at_end, on_failure

_ON_DISK = "/var/tmp"  # /tmp is often memory
_WORTH_THREADS = 1 << 22  # bytes


def back_up(tensors: list[torch.Tensor]) -> bool:
    """Have a failed transaction write these as they are now. False, with a warning, if the disk has no room."""
    if not (size := sum(tensor.nbytes for tensor in tensors)):
        return True
    try:
        folder = tempfile.gettempdir() if "TMPDIR" in os.environ or not os.access(_ON_DISK, os.W_OK) else _ON_DISK
        if size > shutil.disk_usage(folder).free / 2:
            raise OSError(f"they would take more than half of the free space in {folder}")
        parts = _parts(tensors, size)
        with contextlib.ExitStack() as stack:
            files = [stack.enter_context(tempfile.TemporaryFile(dir=folder)) for _ in parts]
            _write_all(files, parts)
            at_end(stack.pop_all().close)
    except OSError as error:
        warnings.warn(
            f"The replay buffer's rows are overwritten without a backup: {error}. Set TMPDIR to a folder with room.",
            stacklevel=2,
        )
        return False
    for file, part in zip(files, parts, strict=True):
        on_failure(_read_back, file, part)
    return True


def _parts(tensors: list[torch.Tensor], size: int) -> list[Sequence[torch.Tensor]]:
    """Two threads fill two files in half the time. A device's rows stay in this thread, whose stream wrote them."""
    if size < _WORTH_THREADS or not all(tensor.is_cpu for tensor in tensors):
        return [tensors]
    return list(zip(*(tensor.tensor_split(2) for tensor in tensors), strict=True))


def _write_all(files: Sequence[BinaryIO], parts: list[Sequence[torch.Tensor]]) -> None:
    if len(parts) > 1:
        # A pool takes no work once the main thread has ended, or if the process may have no more threads.
        with contextlib.suppress(RuntimeError), ThreadPoolExecutor() as pool:
            list(pool.map(_write, files, parts))
            return
    for file, part in zip(files, parts, strict=True):
        _write(file, part)


def _write(file: BinaryIO, tensors: Sequence[torch.Tensor]) -> None:
    file.seek(0)
    for tensor in tensors:
        raw_files.append(file, tensor)
    file.flush()


def _read_back(file: BinaryIO, tensors: Sequence[torch.Tensor]) -> None:
    file.seek(0)
    for tensor in tensors:
        raw_files.read_next(file, tensor.dtype, tensor)
