"""The workers of DistributedCollector, DistributedSyncCollector and RPCCollector take the driver's fixes.

With ``launcher="mp"`` they have them already, like every process that multiprocessing starts.
"""

from __future__ import annotations

import contextlib
import pickle
import socket
import time
from collections.abc import Callable, Sequence
from typing import Any

import torchrl.collectors.distributed as stock
from torch import distributed
from torch.distributed import rpc

from torchrl_devicefix.cluster import arrival
from torchrl_devicefix.cluster.dispatch import AfterFixes, pickled_call, refusal
from torchrl_devicefix.swap import Fix, Upstream, fix

FIX = Fix(
    "cluster.distributed",
    "The submitit jobs of the torch.distributed collectors start in fresh interpreters and run without the fixes.",
    remedy="They get the driver's selection. One without the package is named before collection starts.",
    after="torchrl.collectors.distributed",
    carrier=True,
)
_POLL_SECONDS = 0.1
_ANSWER_SECONDS = 600  # for a worker that is known to be running
_ROLL_CALL = "_devicefix_store"  # on the collector, only while it launches its jobs


def _open_store(host: str) -> distributed.TCPStore:
    """Where workers report. A worker that stopped would otherwise leave the driver waiting for it for ever."""
    # Left to itself, the store listens on every interface, whatever host it is given.
    addresses = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)
    family, *_, address = min(addresses, key=lambda found: found[0] != socket.AF_INET)
    listener = socket.create_server(address, family=family)
    port = listener.getsockname()[1]
    return distributed.TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


def _answer(store: distributed.TCPStore, rank: int, given_up: Callable[[], str]) -> str:
    """What a worker reports, or else the reason to stop waiting for it."""
    while not store.check([str(rank)]):
        if (reason := given_up()) and not store.check([str(rank)]):
            return reason
        time.sleep(_POLL_SECONDS)
    return store.get(str(rank)).decode()


def _job_problems(store: distributed.TCPStore, jobs: Sequence[Any]) -> dict[str, str]:
    def ended(job: Any) -> Callable[[], str]:
        return lambda: f"ended before it could answer; see {job.paths.stderr}" if job.done() else ""

    answers = {f"rank {rank} (job {job.job_id})": _answer(store, rank, ended(job)) for rank, job in enumerate(jobs, 1)}
    return {name: problem for name, problem in answers.items() if problem}


def _release(collector: Any) -> None:
    """Free the ports of a collector whose constructor is about to fail, so that a second attempt can have them."""
    for scheme in (collector._weight_sync_schemes or {}).values():
        with contextlib.suppress(Exception):  # as upstream's own shutdown does
            scheme.shutdown()
    vars(collector).pop("_store", None)
    collector._shutdown = True


class _Executor:
    """A submitit executor whose job takes the fixes first."""

    def __init__(self, executor: Any, report_to: tuple[str, int], rank: int) -> None:
        self._executor, self._report = executor, (report_to, rank)

    def submit(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        return self._executor.submit(AfterFixes(function, *self._report), *args, **kwargs)


def _submit(self: Any, upstream: Upstream, executor: Any, i: int) -> Any:
    if i == 0:
        vars(self)[_ROLL_CALL] = _open_store(self.IPAddr)
    job = upstream(_Executor(executor, (self.IPAddr, vars(self)[_ROLL_CALL].port), rank=i + 1), i)
    if i == self.num_workers - 1:
        jobs = [*self.jobs, job]
        if problems := _job_problems(vars(self).pop(_ROLL_CALL), jobs):
            for started in jobs:
                started.cancel(check=False)
            _release(self)
            raise refusal(self, problems)
    return job


class DistributedSyncCollector(stock.DistributedSyncCollector):
    _init_worker_dist_submitit = fix(FIX)(_submit)


class DistributedCollector(stock.DistributedCollector):
    _init_worker_dist_submitit = fix(FIX)(_submit)

    @fix(FIX)
    def _init_worker_dist_submitit_delayed(self, upstream: Upstream) -> None:
        # The workers run already, and are sent their arguments. The class is the first of those to be unpickled.
        store, collector_class = _open_store(self.IPAddr), self.collector_class
        self.collector_class: Any = AfterFixes(collector_class, (self.IPAddr, store.port))
        try:
            upstream()
        finally:
            self.collector_class = collector_class
        deadline = time.monotonic() + _ANSWER_SECONDS

        def overdue() -> str:
            return f"did not answer in {_ANSWER_SECONDS} s" if time.monotonic() > deadline else ""

        answers = {f"rank {rank}": _answer(store, rank, overdue) for rank in range(1, self.num_workers + 1)}
        if problems := {name: problem for name, problem in answers.items() if problem}:
            _release(self)
            distributed.destroy_process_group()
            raise refusal(self, problems)


class RPCCollector(stock.RPCCollector):
    @fix(FIX)
    def _init_master_rpc(self, upstream: Upstream, world_size: int) -> None:
        upstream(world_size)
        if self.launcher == "mp":
            return
        call = pickled_call(arrival.take_fixes)
        names = [f"COLLECTOR_NODE_{rank}" for rank in range(1, world_size)]
        asked = {name: rpc.rpc_async(name, pickle.loads, args=(call,)) for name in names}
        if problems := {name: problem for name, answer in asked.items() if (problem := answer.wait())}:
            rpc.shutdown()  # the workers wait for this, and then end
            distributed.destroy_process_group()
            _release(self)
            raise refusal(self, problems)


class submitit_delayed_launcher(stock.submitit_delayed_launcher):
    @fix(FIX)
    def __call__(self, upstream: Upstream, main_func: Any) -> Any:
        # The driver is a job too, and is sent only this function, without the script's imports.
        return upstream(AfterFixes(main_func))
