"""A dump replaces the one before it whole or not at all.

The folder may hold other files, so it cannot be swapped itself. The new dump is written inside it, and one rename
marks it as complete. Its entries are then moved up, which the next ``dumps`` or ``loads`` finishes after a kill.
"""

from __future__ import annotations

import shutil
from pathlib import Path

from torchrl import data

from torchrl_devicefix.data.storage_files import lives_in
from torchrl_devicefix.swap import Fix, Upstream, fix

FIX = Fix(
    "buffers.atomic_dumps",
    "A kill or a full disk during `dumps` destroys the dump that was there.",
    remedy="The earlier dump stays until the new one is complete.",
)

_WRITING, _COMPLETE, _REPLACED, _GONE = ".dump-writing", ".dump-complete", ".replaced", ".gone"
# What one dump has and the next may lack.
_OPTIONAL = ("sampler", "writer", "rng_state", "transform.t", "devicefix.pt")


class StagedDumps(data.ReplayBuffer):
    @fix(FIX)
    def dumps(self, upstream: Upstream, path: str | Path) -> None:
        folder = Path(path).absolute()
        if lives_in(self.storage, folder / "storage"):  # the rows are those of the dump, and change with it
            return upstream(path)
        folder.mkdir(exist_ok=True)
        _move_up(folder)
        shutil.rmtree(stage := folder / _WRITING, ignore_errors=True)
        try:
            upstream(stage)
            had_a_dump = (folder / "buffer_metadata.json").exists()
            for name in _OPTIONAL:
                if had_a_dump and (folder / name).exists() and not (stage / name).exists():
                    (stage / f"{name}{_GONE}").touch()
            stage.rename(folder / _COMPLETE)
        finally:
            shutil.rmtree(stage, ignore_errors=True)
        return _move_up(folder)

    @fix(FIX)
    def loads(self, upstream: Upstream, path: str | Path) -> None:
        _move_up(Path(path))
        upstream(path)


def _move_up(folder: Path) -> None:
    """Each step can be repeated."""
    if not (complete := folder / _COMPLETE).is_dir():
        return
    (replaced := complete / _REPLACED).mkdir(exist_ok=True)
    for entry in set(complete.iterdir()) - {replaced}:
        target = folder / entry.name.removesuffix(_GONE)
        if target.exists():
            target.rename(replaced / target.name)
        entry.unlink() if entry.name.endswith(_GONE) else entry.rename(target)
    shutil.rmtree(complete, ignore_errors=True)  # NFS keeps a file that is still open
