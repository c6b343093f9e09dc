"""A dump replaces the one before it whole or not at all."""

from __future__ import annotations

import shutil
from pathlib import Path
from typing import Any

from torchrl import data

from torchrl_devicefix.data.storage_files import lives_in
from torchrl_devicefix.state.files import settle, staged
from torchrl_devicefix.swap import Fix, Upstream, fix

FIX = Fix(
    "buffers.atomic_dumps",
    "A kill or a full disk during `dumps` destroys the dump that was there.",
    remedy="The earlier dump stays until the new one is complete.",
)

_PARTS = ("storage", "sampler", "writer")
# What one dump has and the next may lack.
_OPTIONAL = ("sampler", "writer", "rng_state", "transform.t", "devicefix.pt")


class StagedDumps(data.ReplayBuffer):
    @fix(FIX)
    def dumps(self, upstream: Upstream, path: str | Path) -> None:
        folder = Path(path).absolute()
        if lives_in(self.storage, folder / "storage"):  # the rows are those of the dump, and change with it
            return upstream(path)
        if any((folder / name).is_symlink() or (folder / name).is_mount() for name in _PARTS):  # on another disk
            return upstream(path)
        folder.mkdir(exist_ok=True)
        settle(folder)
        with staged(folder, _OPTIONAL if (folder / "buffer_metadata.json").exists() else ()) as stage:
            for name in _PARTS:
                if (folder / name).is_dir() and _has_own_format(getattr(self, f"_{name}")):
                    shutil.copytree(folder / name, stage / name, symlinks=True)
            return upstream(stage)

    @fix(FIX)
    def loads(self, upstream: Upstream, path: str | Path) -> None:
        settle(Path(path))
        upstream(path)


def _has_own_format(part: Any) -> bool:
    """A user's ``dumps`` may add to what it wrote before, and so has to find that."""
    members = (member for name in _PARTS for member in vars(part).get(f"_{name}s", ()))  # of an ensemble
    methods = (getattr(writer, "dumps", None) for writer in (part, getattr(part, "checkpointer", None)))
    is_own = any(not str(method.__module__).startswith("torchrl.") for method in methods if method is not None)
    return is_own or any(map(_has_own_format, members))
