"""A RayCollector loads in all its workers or in none, and then hands out no batch from before."""

from __future__ import annotations

import pickle
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import cloudpickle
import torchrl.collectors.distributed as stock

from torchrl_devicefix.cluster import ray_actors
from torchrl_devicefix.state.stateful import guard
from torchrl_devicefix.state.transaction import transaction
from torchrl_devicefix.state.worker_loads import load_in_workers
from torchrl_devicefix.swap import Fix, Upstream, changed_results, fix
from torchrl_devicefix.swap.steering import OnUnpickle
from torchrl_devicefix.swap.switchboard import selection
from torchrl_devicefix.workers.calls import WorkerError

FIX = Fix(
    "collectors.ray_loads",
    "A failed load changes some workers of a RayCollector, and an asynchronous one hands out batches from before.",
    remedy="It loads in all workers or in none, and drops those batches.",
    after="torchrl.collectors.distributed",
)
_LOADED = "_loaded_since_last_batch"


class _RayLoads(stock.RayCollector):
    @fix(FIX)
    def load_state_dict(self, upstream: Upstream, state_dict: Any) -> None:
        states = [state_dict] if isinstance(state_dict, OrderedDict) else list(state_dict)
        count = len(self.remote_collectors)
        if len(states) not in (1, count) or ray_actors.FIX.name not in selection():  # an error, or stock workers
            upstream(states)
        else:
            # By value, as Ray would send them, since a state may hold a class of the driver's script.
            sent = [(OnUnpickle(pickle.loads, cloudpickle.dumps(state)),) for state in states]
            try:
                with transaction():
                    load_in_workers(self, _load_worker, sent * (count // len(states)))
            except WorkerError as error:
                raise ValueError(f"The state does not fit, so nothing was loaded. {error}") from error
        setattr(self, _LOADED, True)

    @fix(FIX)
    def _async_iterator(self, upstream: Upstream) -> Iterator[Any]:
        # Upstream's generator holds the requests that are under way. A new one makes its own.
        while True:
            setattr(self, _LOADED, False)
            for batch in upstream():
                yield batch
                if getattr(self, _LOADED):
                    changed_results(FIX)
                    break
            else:
                return


def _load_worker(worker: Any, state: Any) -> None:
    guard(worker)
    worker.load_state_dict(state, strict=False)
