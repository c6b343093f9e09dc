"""After a load, the files of a CSV logger hold the rows that they held at the save."""

from __future__ import annotations

import os
import re
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torchrl import logger as torchrl_logger
from torchrl.record.loggers.csv import CSVLogger

from torchrl_devicefix.state import envelope
from torchrl_devicefix.state.flushing import flush, flush_all
from torchrl_devicefix.state.transaction import on_success, transaction
from torchrl_devicefix.swap import Fix, Upstream, changed_results, fix

FIX = Fix(
    "loggers.csv_rows",
    "A CSVLogger keeps the rows that were written after the save, so a resumed run has them twice.",
    remedy="A load moves them to `NAME.csv.after-save`, and the files end with the unbroken run's rows.",
)
_BESIDE = ".after-save"
# A step, which may be the text of a tensor, and a float. A kill may have cut the row short.
_ROW = re.compile(rb"(tensor\(.*\)|[^,]*),([-+.\de]*|nan|-?inf)\s*|\d*")


class _Rows(CSVLogger):
    @fix(FIX)
    def _checkpoint_state(self, upstream: Upstream) -> dict[str, Any]:
        contents = {name: file.read_bytes() for name, file in _files(self).items()}
        files = {name: [len(content), zlib.crc32(content)] for name, content in contents.items()}
        flush_all([_folder(self) / f"{name}.csv" for name in files])
        return {**_with_own_lists(upstream()), envelope.KEY: envelope.stamp(folder=str(_folder(self)), files=files)}

    @fix(FIX)
    def _load_checkpoint_state(self, upstream: Upstream, state_dict: Mapping[str, Any]) -> None:
        with transaction():
            upstream(_with_own_lists(state_dict))
            on_success(_rewind, self, state_dict.get("scalars", {}), envelope.note(state_dict, envelope.KEY))


def _with_own_lists(state: Mapping[str, Any]) -> dict[str, Any]:
    """Upstream's state shares them with the logger, and so grows with it."""
    return {**state, "scalars": {name: list(rows) for name, rows in state.get("scalars", {}).items()}}


def _folder(logger: Any) -> Path:
    return Path(logger.experiment.log_dir, "scalars").resolve()


def _files(logger: Any) -> dict[str, Path]:
    folder = _folder(logger)
    return {file.relative_to(folder).as_posix()[:-4]: file for file in folder.rglob("*.csv") if _is_a_log(file)}


def _is_a_log(file: Path) -> bool:
    """A table with a header, or with other columns than a step and a value, is the user's."""
    if not file.is_file():
        return False
    with file.open("rb") as opened:
        return _ROW.fullmatch(opened.readline(1 << 12)) is not None


def _rewind(logger: Any, scalars: Mapping[str, Any], note: Mapping[str, Any]) -> None:
    folder, saved = _folder(logger), note.get("files", {})
    contents = {name: file.read_bytes() for name, file in _files(logger).items()}
    kept = {
        name: contents[name][:size]
        for name, (size, checksum) in saved.items()
        if name in contents and zlib.crc32(contents[name][:size]) == checksum
    }
    # The saved run's folder may have been moved, or be mounted elsewhere on this node.
    is_same_folder = note.get("folder") == str(folder) or any(kept.values())
    for name, pairs in scalars.items():
        name = name.lstrip("/")
        rows, content = (
            "".join(f"{step},{value}{os.linesep}" for step, value in pairs).encode(),
            contents.get(name, b""),
        )
        is_the_users = name not in contents and (folder / f"{name}.csv").exists()
        if name in kept or not rows or ".." in Path(name).parts or is_the_users:
            continue
        if rows in content:
            kept[name] = content[: content.index(rows) + len(rows)]
        elif is_same_folder or rows.startswith(content):  # as after the load of an earlier save
            kept[name] = rows
    if is_same_folder:
        kept |= dict.fromkeys(contents.keys() - saved.keys() - kept.keys(), b"")
    for name, wanted in kept.items():
        if wanted != contents.get(name, b""):
            _rewrite(logger.experiment, folder / f"{name}.csv", contents.get(name, b""), wanted)
            changed_results(FIX)


def _rewrite(experiment: Any, file: Path, content: bytes, wanted: bytes) -> None:
    """The rows that go are on disk beside the file before it is cut."""
    if content.startswith(wanted):
        common = len(wanted)
    else:
        same = next((at for at, pair in enumerate(zip(content, wanted, strict=False)) if pair[0] != pair[1]), None)
        common = content.rfind(b"\n", 0, same) + 1
    file.parent.mkdir(parents=True, exist_ok=True)
    if later := content[common:]:
        with open(beside := f"{file}{_BESIDE}", "ab") as opened:
            opened.write(later if later.endswith(b"\n") else later + os.linesep.encode())
        flush(beside)
        torchrl_logger.info("The rows of %s from after the loaded save are now in %s.", file.name, beside)
    for path in [path for path in experiment.files if Path(path).resolve() == file]:
        experiment.files.pop(path).close()
    with file.open("ab") as opened:
        opened.truncate(common)
        opened.write(wanted[common:])
    if not wanted:
        file.unlink()
