"""A dump replaces the one before it whole or not at all."""

from __future__ import annotations

from pathlib import Path

from torchrl import data

from torchrl_devicefix.data.storage_files import lives_in
from torchrl_devicefix.state.files import settle, staged
from torchrl_devicefix.swap import Fix, Upstream, fix

FIX = Fix(
    "buffers.atomic_dumps",
    "A kill or a full disk during `dumps` destroys the dump that was there.",
    remedy="The earlier dump stays until the new one is complete.",
)

# What one dump has and the next may lack.
_OPTIONAL = ("sampler", "writer", "rng_state", "transform.t", "devicefix.pt")


class StagedDumps(data.ReplayBuffer):
    @fix(FIX)
    def dumps(self, upstream: Upstream, path: str | Path) -> None:
        folder = Path(path).absolute()
        if lives_in(self.storage, folder / "storage"):  # the rows are those of the dump, and change with it
            return upstream(path)
        folder.mkdir(exist_ok=True)
        settle(folder)
        with staged(folder, _OPTIONAL if (folder / "buffer_metadata.json").exists() else ()) as stage:
            return upstream(stage)

    @fix(FIX)
    def loads(self, upstream: Upstream, path: str | Path) -> None:
        settle(Path(path))
        upstream(path)
