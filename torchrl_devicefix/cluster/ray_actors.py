"""Ray actors take the driver's fixes while they unpickle their first argument, so also when Ray restarts them."""

from __future__ import annotations

import pickle
import re
import types
from typing import Any

import torchrl.collectors.distributed as stock

from torchrl_devicefix.cluster.arrival import REFUSAL, take_fixes
from torchrl_devicefix.cluster.dispatch import AfterFixes, pickled_call, refusal
from torchrl_devicefix.swap import Fix, Upstream, fix
from torchrl_devicefix.swap.steering import OnUnpickle, shadowed

FIX = Fix(
    "cluster.ray",
    "The actors of RayCollector and RayEvalWorker start in fresh interpreters and run without the fixes.",
    remedy="They get the driver's selection. One without the package is named before collection starts.",
    after="torchrl.collectors.distributed",
    carrier=True,
)


def _problems(actors: dict[str, Any]) -> dict[str, str]:
    """Wait until the actors are built, and say which of them stopped for want of the fixes."""
    import ray  # torchrl has imported it by now

    problems = {}
    for name, actor in actors.items():
        try:
            ray.get(actor.__ray_ready__.remote())
        except ray.exceptions.RayError as error:
            # Ray passes on only the text. Any other failure comes up again where it would on stock.
            if found := re.search(f"{REFUSAL}(.*)", str(error)):
                problems[name] = found[1]
    return problems


def _fixed_on_arrival(cls: Any) -> Any:
    """Ray's actor class holds the methods that ``cls`` has when a worker unpickles it, which is before any argument."""
    if not isinstance(cls, type):
        return cls
    arrive = OnUnpickle(pickle.loads, pickled_call(take_fixes))
    return types.new_class(cls.__name__, (cls,), exec_body=lambda body: body.update(_fixes_taken=arrive))


class RayCollector(stock.RayCollector):
    @fix(FIX)
    def _make_collector(upstream: Any, cls: Any, *, env_maker: Any, policy: Any, other_params: Any) -> Any:  # type: ignore[misc]
        import ray

        if isinstance(env_maker, ray.ObjectRef):  # Ray resolves a reference only if it is the argument itself
            other_params = {**other_params, "worker_idx": AfterFixes(other_params["worker_idx"])}
        else:
            env_maker = AfterFixes(env_maker)
        return upstream(cls, env_maker=env_maker, policy=policy, other_params=other_params)

    @fix(FIX)
    def add_collectors(self, upstream: Upstream, *args: Any, **kwargs: Any) -> None:
        import ray

        actors = self.remote_collectors
        known = len(actors)
        with shadowed(self, collector_class=_fixed_on_arrival(self.collector_class)):
            upstream(*args, **kwargs)
        if problems := _problems({f"worker {index}": actors[index] for index in range(known, len(actors))}):
            while len(actors) > known:
                ray.kill(actors.pop())
            if not hasattr(self, "_weight_sync_initialized"):  # the constructor fails, so nobody can shut it down
                self._runtime_lease.release()
            raise refusal(self, problems)


class RayEvalWorker(stock.RayEvalWorker):
    @fix(FIX)
    def __init__(self, upstream: Upstream, init_fn: Any, *args: Any, **kwargs: Any) -> None:
        # This constructor does not wait for its actor, so a refusal comes up in place of the first result.
        upstream(AfterFixes(init_fn), *args, **kwargs)
