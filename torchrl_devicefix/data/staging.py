"""A dump replaces the one before it whole or not at all."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torchrl import data

from torchrl_devicefix.data.storage_files import ITEMS, METADATA, STRUCTURE, lives_in
from torchrl_devicefix.state.files import stale_entries
from torchrl_devicefix.state.flushing import flush_all, flush_tree
from torchrl_devicefix.state.publishing import finish, merged_into
from torchrl_devicefix.state.reading import read_whole
from torchrl_devicefix.state.scratch import is_in_scratch
from torchrl_devicefix.swap import Fix, Upstream, fix
from torchrl_devicefix.swap.steering import shadowed

FIX = Fix(
    "buffers.atomic_dumps",
    "A kill or a full disk during `dumps` destroys the dump that was there, and a reader can get a mix of two.",
    remedy="The earlier dump stays until the new one is complete and on disk.",
)

_PARTS = ("storage", "sampler", "writer")
# What one dump has and the next may lack, and a load would take for the next one's.
_OPTIONAL = ("rng_state", "transform.t", "devicefix.pt")
_ENTRIES = (*_PARTS, "rng_state", "transform.t", "devicefix.pt", "prefetch.pkl", "buffer_metadata.json")


class StagedDumps(data.ReplayBuffer):
    @fix(FIX)
    def dumps(self, upstream: Upstream, path: str | Path) -> None:
        folder = Path(path).absolute()
        if is_in_scratch(folder):
            return upstream(path)
        on_another_disk = any((folder / name).is_symlink() or os.path.ismount(folder / name) for name in _PARTS)
        if on_another_disk or lives_in(self.storage, folder / "storage"):  # then the rows change with the dump
            finish(folder, folder)
            upstream(path)
            for name in _ENTRIES:
                flush_tree(folder / name)
            return flush_all([folder, folder.parent])
        own = [name for name in _PARTS if _has_own_format(getattr(self, f"_{name}"))]
        with merged_into(folder, lambda new: _outdated(new, folder), own) as stage, contextlib.ExitStack() as stack:
            for name in own:
                stack.enter_context(_dumping_in_place(getattr(self, f"_{name}"), folder / name))
            upstream(stage)
        return None

    @fix(FIX)
    def loads(self, upstream: Upstream, path: str | Path) -> None:
        read_whole(Path(path), upstream, lambda entry: entry.parts[0] in _ENTRIES)


def _outdated(stage: Path, folder: Path) -> list[str]:
    if not (folder / "buffer_metadata.json").exists():
        return []
    storages = [own.relative_to(stage) for own in (stage / "storage", *stage.glob("storage/**/")) if own.is_dir()]
    formats = [(own / name).as_posix() for own in storages for name in (ITEMS, STRUCTURE, METADATA)]
    of_writers = (own.relative_to(folder) for own in folder.glob("writer/**/metadata.json"))
    counts = [own.as_posix() for own in of_writers if all(map(str.isdigit, own.parts[1:-1]))]  # an ensemble's too
    return [
        *(name for name in _OPTIONAL if not (stage / name).exists()),
        *formats,
        *counts,
        *stale_entries(stage, folder),
    ]


@contextlib.contextmanager
def _dumping_in_place(part: Any, folder: Path) -> Iterator[None]:
    def dumps(staged: Path) -> None:
        stack.close()  # first, since it may pickle its attributes
        part.dumps(folder)
        if folder.name == "writer" and folder.is_dir():  # the dump's record repeats its counts
            shutil.copytree(folder, staged, symlinks=True)

    with contextlib.ExitStack() as stack:
        stack.enter_context(shadowed(part, dumps=dumps))
        yield


def _has_own_format(part: Any) -> bool:
    """A user's ``dumps`` may add to what it wrote before, or record where it writes, so it gets the real folder."""
    members = (member for name in _PARTS for member in vars(part).get(f"_{name}s", ()))  # of an ensemble
    checkpointer = getattr(part, "checkpointer", None)
    methods = [
        *(getattr(own, "dumps", None) for own in (part, checkpointer)),
        *getattr(checkpointer, "_save_hooks", ()),
    ]
    is_own = any(not str(method.__module__).startswith("torchrl.") for method in methods if method is not None)
    return is_own or any(map(_has_own_format, members))
