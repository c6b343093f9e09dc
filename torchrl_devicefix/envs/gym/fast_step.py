"""A step finds its specs directly, and does not reshape or complete outputs that have their shapes already."""

from __future__ import annotations

from typing import Any

from tensordict import TensorDict, TensorDictBase
from torchrl.data import Composite
from torchrl.envs.libs import gym as stock

from torchrl_devicefix.swap import Fix, StandIn, Upstream, fix

FIX = Fix(
    "gym.fast_step",
    "Each step searches for the specs of its action, its reward and its flags, to check shapes that are right.",
    remedy="It finds them directly and keeps their shapes until the specs change, with the same results.",
    after="torchrl.envs.libs.gym",
)
_SHAPES = "shapes of the reward and the flags"  # in the cache that torchrl empties when a spec changes
_CHECKS = StandIn(FIX, stock.GymWrapper, "_complete_done", wraps=("_step_proc_data",))


def _only_leaf(specs: Any, name: str) -> Any:
    """``None`` unless the env has this one spec of its kind, under the usual name."""
    if type(specs) is not Composite or type(full := specs._specs.get(f"full_{name}_spec")) is not Composite:
        return None
    leaf = full._specs.get(name)
    return leaf if len(full._specs) == 1 and not isinstance(leaf, Composite) else None


class _FastStep(stock.GymWrapper):
    @fix(FIX)
    def action_spec(self, upstream: Upstream) -> Any:
        return upstream() if (leaf := _only_leaf(self.__dict__.get("_input_spec"), "action")) is None else leaf

    @fix(FIX)
    def reward_spec(self, upstream: Upstream) -> Any:
        return upstream() if (leaf := _only_leaf(self.__dict__.get("_output_spec"), "reward")) is None else leaf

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
