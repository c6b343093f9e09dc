"""Python waits at exit for worker processes, and they wait for orders. This ends them first."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from typing import Any, cast

from torchrl.collectors import AsyncBatchedCollector, Collector, MultiCollector
from torchrl.envs import ParallelEnv
from torchrl.envs.async_envs import ProcessorAsyncEnvPool

from torchrl_devicefix.swap import Fix, Upstream, fix_function
from torchrl_devicefix.workers.exits import COLLECTORS, ENVS, GRACE_SECONDS, at_exit
from torchrl_devicefix.workers.interruption import collecting_thread
from torchrl_devicefix.workers.nesting import batched_base

FIX = Fix(
    "collectors.exit",
    "A script that ends or raises with a live multi-process collector, ParallelEnv or AsyncEnvPool hangs.",
    remedy="Their workers are shut down, and the script exits with its own status.",
)


def _shut_down(collector: Any) -> None:
    collector.shutdown(timeout=GRACE_SECONDS, raise_on_error=False)


def _stop_thread(collector: Any) -> None:
    """It would report the end of its env's workers as an error."""
    thread = None if collector.closed else collecting_thread(collector)
    if thread is not None and isinstance(batched_base(collector.env), ParallelEnv):
        collector._stop = True
        thread.join(GRACE_SECONDS)


def _end_workers(env: Any) -> None:
    """Not ``close``, which waits for hours on a worker that is stuck or was interrupted."""
    workers = [worker for worker in vars(env).get("_workers", ()) if not worker._closed]
    for channel in env.parent_channels if workers else ():
        with contextlib.suppress(OSError):
            channel.send(("close", None))
    deadline = time.monotonic() + GRACE_SECONDS
    for worker in workers:
        worker.join(max(0.0, deadline - time.monotonic()))
    env._terminate_and_join_workers(workers, timeout=1.0)
    env.is_closed = True


def _end_pool(pool: Any) -> None:
    if any(worker.is_alive() for worker in pool.threads):
        pool.shutdown()


def _ends_at_exit(cls: type, starter: str, end: Callable[[Any], object], priority: int) -> None:
    @fix_function(FIX, starter, cast(Any, cls))
    def start(owner: Any, upstream: Upstream) -> Any:
        try:
            return upstream()
        finally:  # a start that fails may leave some of the workers running
            at_exit(owner, end, priority)
            # One that is left to the interpreter's last collection starts a thread there, and waits for it for ever.
            for scheme in (vars(owner).get("_weight_sync_schemes") or {}).values():
                at_exit(scheme, type(scheme).shutdown, ENVS)


_ends_at_exit(MultiCollector, "_run_processes", _shut_down, COLLECTORS)
_ends_at_exit(AsyncBatchedCollector, "_ensure_started", _shut_down, COLLECTORS)
_ends_at_exit(Collector, "start", _stop_thread, COLLECTORS)
_ends_at_exit(ParallelEnv, "_start_workers", _end_workers, ENVS)
_ends_at_exit(ProcessorAsyncEnvPool, "_setup", _end_pool, ENVS)
