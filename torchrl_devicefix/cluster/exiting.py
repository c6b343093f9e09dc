"""Python waits at exit for the processes that a distributed collector has started here, and they wait for orders."""

from __future__ import annotations

from multiprocessing.process import BaseProcess
from typing import Any

import torchrl.collectors.distributed as stock

from torchrl_devicefix.swap import Fix, Upstream, fix
from torchrl_devicefix.workers.exits import COLLECTORS, GRACE_SECONDS, at_exit

FIX = Fix(
    "collectors.distributed_exit",
    'A script that ends or raises with a live distributed collector hangs, if its launcher is "mp".',
    remedy="Its workers are ended, and the script exits with its own status.",
    after="torchrl.collectors.distributed",
)


def _launch(self: Any, upstream: Upstream, *args: Any, **kwargs: Any) -> Any:
    if isinstance(job := upstream(*args, **kwargs), BaseProcess):
        at_exit(job, _end, COLLECTORS)
    return job


def _end(job: Any) -> None:
    """Not the collector's ``shutdown``, which waits without a limit for a worker that is sending a batch."""
    if not job._closed:
        job.terminate()
        job.join(GRACE_SECONDS)
        job.kill()


class _Distributed(stock.DistributedCollector):
    _init_worker_dist_mp = fix(FIX)(_launch)


class _DistributedSync(stock.DistributedSyncCollector):
    _init_worker_dist_mp = fix(FIX)(_launch)


class _RPC(stock.RPCCollector):
    _init_worker_rpc = fix(FIX)(_launch)
