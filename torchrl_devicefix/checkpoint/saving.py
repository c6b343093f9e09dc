"""A save that is killed never costs the checkpoint that it was to replace."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from torchrl.checkpoint import Checkpoint

from torchrl_devicefix.state.files import publish, settle
from torchrl_devicefix.swap import Fix, Upstream, fix

FIX = Fix(
    "checkpoint.saving",
    "A kill or Ctrl-C while a Checkpoint replaces an earlier one can leave neither.",
    remedy="One of the two is always whole.",
)


class _Saving(Checkpoint):
    @fix(FIX)
    def _publish_path(upstream: Any, source: Any, destination: Path) -> None:  # type: ignore[misc]
        if source.is_file() and not destination.is_dir():
            source.replace(destination)
        elif source.is_dir() and destination.is_dir() and not destination.is_symlink():
            publish(source, destination, outdated=[entry.name for entry in destination.glob("[!.]*")])
        else:
            upstream(source, destination)

    @fix(FIX)
    def manifest(cls, upstream: Upstream, path: str | Path) -> dict[str, Any]:
        settle(cls._local_path(path))  # every read starts here
        return upstream(path)
