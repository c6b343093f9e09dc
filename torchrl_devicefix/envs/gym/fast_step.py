"""A step's outputs are not reshaped and completed where they already have the shapes of their specs."""

from __future__ import annotations

from typing import Any

from tensordict import TensorDict, TensorDictBase
from torchrl.envs.libs import gym as stock

from torchrl_devicefix.swap import Fix, StandIn, Upstream, fix

FIX = Fix(
    "gym.fast_step",
    "Each step looks up the specs of its reward and its flags anew, to check shapes that are right.",
    remedy="It keeps those shapes until the specs change, with the same results.",
    after="torchrl.envs.libs.gym",
)
_SHAPES = "shapes of the reward and the flags"  # in the cache that torchrl empties when a spec changes
_CHECKS = StandIn(FIX, stock.GymWrapper, "_complete_done", wraps=("_step_proc_data",))


class _FastStep(stock.GymWrapper):
    @fix(FIX)
    def _step_proc_data(self, upstream: Upstream, outputs: TensorDictBase) -> TensorDictBase:
        own = self.__dict__
        is_plain = type(outputs) is TensorDict and outputs._batch_size == own["_batch_size"]
        if not (is_plain and own.get("_is_spec_locked") and not own["_run_type_checks"] and _CHECKS.holds(self)):
            return upstream(outputs)
        if (shapes := own["_cache"].get(_SHAPES)) is None:
            specs = (*self.full_reward_spec.items(True, True), *self.full_done_spec.items(True, True))
            shapes = own["_cache"][_SHAPES] = [(key, spec.shape) for key, spec in specs]
        entries: dict[Any, Any] = outputs._tensordict
        for key, shape in shapes:
            if key not in entries or entries[key].shape != shape:
                return upstream(outputs)
        return outputs
