"""The report of uploads, downloads and waits."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from torchrl_devicefix.diagnostics.traffic import Traffic
from torchrl_devicefix.diagnostics.traffic_watch import listening


class TransferReport:
    """A blocking copy counts as a wait too."""

    uploads = downloads = waits = 0

    def _add(self, traffic: Traffic) -> None:
        self.uploads += traffic.uploads
        self.downloads += traffic.downloads
        self.waits += traffic.waits


@contextlib.contextmanager
def count_transfers() -> Iterator[TransferReport]:
    """Count uploads, downloads and waits inside a ``with`` block."""
    report = TransferReport()
    with listening(report._add):
        yield report
