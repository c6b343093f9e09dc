"""A save never costs the checkpoint that it was to replace, whoever is killed and whoever else is in the folder."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Any

from torchrl.checkpoint import Checkpoint, CheckpointRotation

from torchrl_devicefix.state.flushing import flush, flush_tree
from torchrl_devicefix.state.publishing import staged
from torchrl_devicefix.state.reading import folder_with
from torchrl_devicefix.state.scratch import remove_remains
from torchrl_devicefix.swap import Fix, Upstream, fix
from torchrl_devicefix.swap.catalogue import PACKAGE, VERSION

FIX = Fix(
    "checkpoint.saving",
    "A kill or a power cut while a Checkpoint replaces an earlier one can leave neither, and a reader can find none.",
    remedy="One of the two is always whole and on disk, and a later save removes what a killed one left.",
)
_LOOKS = 5


class _Saving(Checkpoint):
    @fix(FIX)
    def save(self, upstream: Upstream, path: str | Path, **options: Any) -> Any:
        destination = self._local_path(path)
        destination.parent.mkdir(parents=True, exist_ok=True)
        with staged(destination.parent) as stage:
            upstream(stage.path, **options)
            is_other_kind = os.path.lexists(destination) and destination.is_dir() != stage.path.is_dir()
            if is_other_kind or (destination.is_symlink() and stage.path.is_dir()):  # no rename replaces those
                flush_tree(stage.path)
                self._publish_path(stage.path, destination)
                flush(destination.parent)
            else:
                stage.replace(destination)
        return destination

    @fix(FIX)
    def manifest(cls, upstream: Upstream, path: str | Path) -> dict[str, Any]:
        source = cls._local_path(path)
        for _ in range(_LOOKS):
            with contextlib.suppress(OSError):  # a writer has just moved it, or NFS has lost the old one
                return upstream(folder_with(source, "manifest.json"))
        return upstream(path)

    @fix(FIX)
    def _new_manifest(upstream: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:  # type: ignore[misc]
        manifest = upstream(*args, **kwargs)
        manifest["versions"][PACKAGE] = VERSION
        return manifest

    @fix(FIX)
    def _compare_versions(upstream: Any, manifest_versions: Any) -> dict[str, Any]:  # type: ignore[misc]
        comparison = upstream(manifest_versions)
        if comparison and isinstance(saved := manifest_versions.get(PACKAGE), str):
            comparison["versions"][PACKAGE] = {"checkpoint": saved, "runtime": VERSION, "matches": saved == VERSION}
            comparison["version_skew"] |= saved != VERSION
        return comparison


class _Rotation(CheckpointRotation):
    @fix(FIX)
    def _all_records(self, upstream: Upstream) -> list[Any]:
        while True:  # another process may add one after the listing, and remove the one that was listed
            listed = _listing(self)
            records = upstream()
            if _listing(self) == listed:
                return records

    @fix(FIX)
    def load_latest(self, upstream: Upstream, checkpoint: Checkpoint, **options: Any) -> Any:
        while True:
            listed = _listing(self)
            try:
                return upstream(checkpoint, **options)
            except Exception:
                if _listing(self) == listed:  # else it may have been rotated away
                    raise

    @fix(FIX)
    def prune(self, upstream: Upstream) -> tuple[Path, ...]:
        remove_remains(self.directory)
        return upstream()

    @fix(FIX)
    def _remove_atomically(self, upstream: Upstream, path: Path) -> None:
        try:
            upstream(path)
        except OSError:
            if os.path.lexists(path):  # else another writer came first, or NFS keeps an open file for now
                raise


def _listing(rotation: Any) -> list[str]:
    try:
        return sorted(name for name in os.listdir(rotation.directory) if name.startswith(f"{rotation.prefix}-"))
    except OSError:
        return []
