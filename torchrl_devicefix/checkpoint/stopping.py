"""Under StopOnSignal the workers outlive a signal to the whole job, so that the batch ends and the run is saved."""

from __future__ import annotations

import signal
from multiprocessing.process import BaseProcess
from typing import Any, cast

from torchrl.checkpoint import StopOnSignal
from torchrl.data.replay_buffers.storages import tensor

from torchrl_devicefix.swap import Fix, Upstream, fix, fix_function
from torchrl_devicefix.workers import lifelines
from torchrl_devicefix.workers.exits import SIGNALS, at_exit

FIX = Fix(
    "checkpoint.stop_on_signal",
    "Under StopOnSignal a SIGTERM to the whole job kills the workers, so nothing is saved.",
    remedy="Workers sit out the signals that it handles, so that the batch ends and the run is saved.",
)


class _Stopping(StopOnSignal):
    @fix(FIX)
    def __enter__(self, upstream: Upstream) -> Any:
        entered = upstream()
        lifelines.spare_workers(self, tuple(self._previous_handlers))  # it has none outside the main thread
        at_exit(self, lambda _: lifelines.stop_sparing_all(), SIGNALS)  # Python terminates daemons at exit
        return entered

    @fix(FIX)
    def __exit__(self, upstream: Upstream, *error: Any) -> Any:
        try:
            lifelines.spare_workers(self, ())
        finally:
            upstream(*error)


fix_function(FIX, "start", cast(Any, BaseProcess))(lifelines.start)


@fix_function(FIX, "terminate", cast(Any, BaseProcess))
def _terminate(process: Any, upstream: Upstream) -> None:
    lifelines.stop_sparing(process)
    upstream()


@fix_function(FIX, "_register_cleanup_handlers", tensor)
def _register_cleanup_handlers(upstream: Upstream) -> None:
    """The first storage with ``auto_cleanup`` would take the signals over, and delete its rows before the save."""
    stops = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    stops = {number: stop for number, stop in stops.items() if isinstance(stop, StopOnSignal)}
    with lifelines.handlers_kept():
        upstream()
    for number, stop in cast(dict[signal.Signals, StopOnSignal], stops).items():
        if (cleanup := signal.getsignal(number)) is not stop:
            signal.signal(number, stop)
            setattr(tensor, f"_ORIGINAL_{number.name}_HANDLER", stop._previous_handlers[number])
            stop._previous_handlers[number] = cleanup
