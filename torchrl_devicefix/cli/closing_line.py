"""The verdict that ends a run on the simulated device."""

from __future__ import annotations

import atexit
import multiprocessing.util
import os
import sys

from torchrl_devicefix.diagnostics.tables import counted
from torchrl_devicefix.testing.simulator import tally
from torchrl_devicefix.testing.simulator.sizes import format_size
from torchrl_devicefix.testing.simulator.verdicts import Verdict, judge


class ClosingLine:
    """Creating one starts the count. It prints at exit, after the script's own threads, workers and handlers."""

    def __init__(self) -> None:
        self._process = os.getpid()
        self._failure: Verdict | None = None
        tally.start()
        atexit.register(self._print)

    def note_failure(self, error: BaseException) -> None:
        self._failure = judge(error)

    def note_failed_set_up(self) -> None:
        self._failure = Verdict.NOT_SIMULATED

    def _print(self) -> None:
        if os.getpid() == self._process:
            multiprocessing.util._exit_function()  # type: ignore[attr-defined]
            if sys.stdout and not sys.stdout.closed:
                sys.stdout.flush()
            print(f"torchrl-devicefix: {sentence(self._failure, tally.finish())}", file=sys.stderr)


def sentence(failure: Verdict | None, totals: tally.Totals) -> str:
    """A child's error counts where it involves the device, also if the script has outlived it."""
    if failure in (None, Verdict.OTHER_FAILURE):
        failure = next((one for one in (Verdict.NOT_SIMULATED, Verdict.DEVICE_FAULT) if one in totals.endings), failure)
    if not (totals.operators or totals.uploads or totals.downloads):
        return f"{(failure or Verdict.NOTHING_CHECKED).value}. Nothing ran on the simulated device."
    work = f"{counted(totals.operators, 'operator')}, {counted(totals.uploads, 'upload')}"
    work += f" and {counted(totals.downloads, 'download')}"
    if totals.processes > 1:
        work += f", in {totals.processes} processes"
    peak = (
        f" Peak memory: {format_size(totals.peak_bytes)} in tensors, without workspaces." if totals.peak_bytes else ""
    )
    return f"{(failure or Verdict.PASSED).value}. The simulated device ran {work}.{peak}"
