"""The report of uploads, downloads and waits by source line."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import NamedTuple

from torchrl_devicefix.diagnostics.sources import Place, calling_lines, source_line
from torchrl_devicefix.diagnostics.tables import counted, table
from torchrl_devicefix.diagnostics.traffic import NOTHING, Traffic
from torchrl_devicefix.diagnostics.traffic_watch import listening

_PRINTED_LINES = 25


class TransferLine(NamedTuple):
    """One row. ``called_from`` is the nearest line of the user's own code, where ``line`` is a library's."""

    calls: int
    uploads: int
    downloads: int
    waits: int
    line: str
    called_from: str


class TransferReport:
    """What ``count_transfers`` has seen so far. Printing it gives a table. A blocking copy is a wait too."""

    def __init__(self) -> None:
        self._by_place: dict[tuple[Place | None, Place | None], tuple[int, Traffic]] = {}
        self._total = NOTHING
        self._lock = threading.Lock()

    @property
    def uploads(self) -> int:
        """Copies from the host to an accelerator."""
        return self._total.uploads

    @property
    def downloads(self) -> int:
        """Copies from an accelerator to the host."""
        return self._total.downloads

    @property
    def waits(self) -> int:
        """Times that the host stopped until an accelerator had caught up."""
        return self._total.waits

    @property
    def lines(self) -> list[TransferLine]:
        """The counts by source line, most frequent first."""
        with self._lock:
            entries = list(self._by_place.items())
        rows = [
            TransferLine(
                calls,
                *traffic,
                line=source_line(*place) if place else "(inside PyTorch)",
                called_from=source_line(*caller) if caller and caller != place else "",
            )
            for (place, caller), (calls, traffic) in entries
        ]
        return sorted(rows, key=lambda row: -row.calls)

    def __repr__(self) -> str:
        totals = (counted(self.uploads, "upload"), counted(self.downloads, "download"), counted(self.waits, "wait"))
        text, rows = [f"Transfers: {', '.join(totals)}"], self.lines
        if rows:
            caller = "called from" if any(row.called_from for row in rows[:_PRINTED_LINES]) else ""
            text.append(table(("calls", "uploads", "downloads", "waits", "line", caller), rows[:_PRINTED_LINES]))
        if rest := rows[_PRINTED_LINES:]:
            text.append(f"and {counted(sum(row.calls for row in rest), 'call')} on {counted(len(rest), 'other line')}")
        return "\n".join(text)

    def _add(self, traffic: Traffic) -> None:
        key = calling_lines(sys._getframe())
        with self._lock:
            calls, so_far = self._by_place.get(key, (0, NOTHING))
            self._by_place[key] = calls + 1, so_far.plus(traffic)
            self._total = self._total.plus(traffic)


@contextlib.contextmanager
def count_transfers() -> Iterator[TransferReport]:
    """Count the copies between the host and any accelerator, and the waits for it, by source line.

    It covers this thread and the threads that start inside the block, but not other processes.
    """
    report = TransferReport()
    with listening(report._add):
        yield report
