"""The evaluation in the actor of an Evaluator with ``backend="ray"``."""

from __future__ import annotations

from typing import Any

from torchrl.collectors.distributed._ray_eval_runtime import RayEvalRuntime

from torchrl_devicefix.evaluation.isolation import evaluating, warn_of_blank
from torchrl_devicefix.evaluation.rollouts import module_behind, with_memory
from torchrl_devicefix.swap import Fix, Upstream, fix
from torchrl_devicefix.swap.steering import shadowed

FIX = Fix(
    "evaluator.ray",
    "A Ray evaluation runs in train mode, updates its statistics, and clears a recurrent policy's memory.",
    remedy="It runs in eval mode, with fixed statistics and with the transforms that the policy needs.",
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
