"""After a load, an asynchronous RayCollector hands out no batch from before it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torchrl.collectors.distributed as stock

from torchrl_devicefix.swap import Fix, Upstream, fix

FIX = Fix(
    "collectors.ray_loads",
    "After a load, an asynchronous RayCollector still hands out the batches that its workers had made before.",
    remedy="It drops them.",
    after="torchrl.collectors.distributed",
)
_LOADED = "_loaded_since_last_batch"


class _RayLoads(stock.RayCollector):
    @fix(FIX)
    def load_state_dict(self, upstream: Upstream, state_dict: Any) -> None:
        upstream(state_dict)
        setattr(self, _LOADED, True)

    @fix(FIX)
    def _async_iterator(self, upstream: Upstream) -> Iterator[Any]:
        # Upstream's generator holds the requests that are under way. A new one makes its own.
        while True:
            setattr(self, _LOADED, False)
            for batch in upstream():
                yield batch
                if getattr(self, _LOADED):
                    break
            else:
                return
