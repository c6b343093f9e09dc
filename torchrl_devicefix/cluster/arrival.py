"""What a worker runs before anything else.

This module is pickled by value, since the worker may lack the package or have another version of it. So it
imports nothing of the package at its top.
"""

from __future__ import annotations

import importlib
import socket
import sys

REFUSAL = "Refused by torchrl_devicefix: "


def take_fixes(version: str, selection: list[str]) -> str:
    """Switch on the driver's fixes. Returns why that was impossible, or an empty string."""
    where = f"on {socket.gethostname()} ({sys.executable})"
    try:
        package = importlib.import_module("torchrl_devicefix")
        found = getattr(package, "__version__", "of an unknown version")
        if found != version:
            return f"{where} has torchrl_devicefix {found}"
        importlib.import_module("torchrl_devicefix.swap.switchboard").select(selection)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "torchrl_devicefix":
            return f"{where} lacks torchrl_devicefix"
        return f"{where} cannot load torchrl_devicefix: {error!r}"
    return ""


def take_fixes_or_stop(
    version: str, selection: list[str], report_to: tuple[str, int] | None = None, rank: int | None = None
) -> None:
    """Like ``take_fixes``, but raises. It first writes the outcome to the driver's store, if there is one."""
    problem = take_fixes(version, selection)
    if report_to is not None:
        from torch import distributed

        store = distributed.TCPStore(*report_to)
        key = str(distributed.get_rank() if rank is None else rank)
        store.set(key, problem)
        if problem:
            store.get(key)  # `set` does not wait, and this process is about to end
    if problem:
        raise RuntimeError(REFUSAL + problem)
