"""The rows that a load overwrites are kept in a temporary file, since they may not fit in memory twice."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
import warnings
from typing import BinaryIO

import torch

from torchrl_devicefix.data import raw_files
from torchrl_devicefix.state.transaction import at_end, on_failure

_ON_DISK = "/var/tmp"  # /tmp is often memory


def back_up(tensors: list[torch.Tensor]) -> bool:
    """Have a failed transaction write these as they are now. False, with a warning, if the disk has no room."""
    if not (size := sum(tensor.nbytes for tensor in tensors)):
        return True
    try:
        folder = tempfile.gettempdir() if "TMPDIR" in os.environ or not os.access(_ON_DISK, os.W_OK) else _ON_DISK
        if size > shutil.disk_usage(folder).free / 2:
            raise OSError(f"they would take more than half of the free space in {folder}")
        with contextlib.ExitStack() as stack:
            file = stack.enter_context(tempfile.TemporaryFile(dir=folder))
            for tensor in tensors:
                raw_files.append(file, tensor)
            file.flush()
            at_end(stack.pop_all().close)
    except OSError as error:
        warnings.warn(
            f"The replay buffer's rows are overwritten without a backup: {error}. Set TMPDIR to a folder with room.",
            stacklevel=2,
        )
        return False
    on_failure(_read_back, file, tensors)
    return True


def _read_back(file: BinaryIO, tensors: list[torch.Tensor]) -> None:
    file.seek(0)
    for tensor in tensors:
        raw_files.read_next(file, tensor.dtype, tensor)
