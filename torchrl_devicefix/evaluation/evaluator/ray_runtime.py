"""The evaluation in the actor of an Evaluator with ``backend="ray"``."""

from __future__ import annotations

from typing import Any

from torchrl.collectors.distributed._ray_eval_runtime import RayEvalRuntime

from torchrl_devicefix.devices.backends import started_devices
from torchrl_devicefix.evaluation.isolation import evaluating, warn_of_blank
from torchrl_devicefix.evaluation.rollouts import module_behind, with_memory
from torchrl_devicefix.evaluation.statistics.sources import Statistics, give_statistics
from torchrl_devicefix.evaluation.videos import dump_videos
from torchrl_devicefix.state.env_snapshot import Snapshot, restore_env, snapshot_env
from torchrl_devicefix.state.streams import read_streams, set_streams
from torchrl_devicefix.swap import Fix, Upstream, adds, fix
from torchrl_devicefix.swap.steering import shadowed

FIX = Fix(
    "evaluator.ray",
    "A Ray evaluation runs in train mode, updates its statistics, clears a policy's memory and dumps no video.",
    remedy="It runs in eval mode, with fixed statistics and the transforms that the policy needs, and dumps videos.",
    after="torchrl.collectors.distributed._ray_eval_runtime",
)


class _Runtime(RayEvalRuntime):
    @fix(FIX)
    def eval(self, upstream: Upstream, *args: Any, **kwargs: Any) -> dict[str, Any]:
        with (
            evaluating(module_behind(self.policy), self.env) as blank,
            shadowed(self, env=with_memory(self.env, self.policy)),
        ):
            warn_of_blank(blank)
            return upstream(*args, **kwargs)

    @adds(FIX)
    def _take_statistics(self, statistics: Statistics) -> bool:
        return give_statistics(self.env, statistics)

    @adds(FIX)
    def _dump_videos(self, step: int | None) -> None:
        dump_videos(self.env, step=step)

    @adds(FIX)
    def _snapshot_env(self) -> Snapshot:
        return {**snapshot_env(self.env), "random": read_streams(started_devices(), with_python=True)}

    @adds(FIX)
    def _restore_env(self, snapshot: Snapshot) -> None:
        if not restore_env(self.env, snapshot).another_run:
            set_streams(snapshot.get("random", {}), started_devices())
