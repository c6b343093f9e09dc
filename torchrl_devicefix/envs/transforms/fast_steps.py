"""The steps of the transforms that most scripts use, on flat keys: torchrl's arithmetic, without its look-ups."""

from __future__ import annotations

from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor
from torchrl.envs import InitTracker, RewardSum, StepCounter, VecNorm

from torchrl_devicefix.devices.backends import CPU
from torchrl_devicefix.envs.stepping.transitions import put
from torchrl_devicefix.swap import Fix, StandIn, Upstream, fix_function

FIX = Fix(
    "transforms.fast_steps",
    "StepCounter, RewardSum, InitTracker and VecNorm spend most of a step on looking up their keys and specs.",
    remedy="They keep to the arithmetic, with the same results.",
)
_COUNTER = StandIn(
    FIX,
    StepCounter,
    *("step_count_keys", "truncated_keys", "done_keys", "_propagate_to_nested_keys"),
    wraps=("_step",),
)
_SUM = StandIn(FIX, RewardSum, "in_keys", "out_keys", wraps=("_step",))
_TRACKER = StandIn(FIX, InitTracker, "init_keys", "parent", wraps=("_call",))
_NORM = StandIn(FIX, VecNorm, "_init", "_update", wraps=("_call",))
_DONE = ["done"]
with torch.inference_mode(False):
    _ONE = torch.ones((), dtype=torch.int64, device=CPU)  # torch would make this of a Python number at every step


def _only(keys: Any) -> str | None:
    """The key of a list that has one, if it is flat."""
    return keys[0] if type(keys) is list and len(keys) == 1 and type(keys[0]) is str else None


@fix_function(FIX, "_step", StepCounter)
def _count(counter: Any, upstream: Upstream, tensordict: Any, next_tensordict: Any) -> Any:
    if not (_COUNTER.holds(counter) and type(tensordict) is type(next_tensordict) is TensorDict):
        return upstream(tensordict, next_tensordict)
    own, limit = counter.__dict__, counter.max_steps
    key, truncated_key = _only(own.get("_step_count_keys")), _only(own.get("_truncated_keys"))
    count = tensordict._tensordict.get(key)
    if type(count) is not Tensor or count.dtype is not torch.int64 or own.get("_done_keys") != _DONE:
        return upstream(tensordict, next_tensordict)
    entries = next_tensordict._tensordict
    has_one_group = _only(own.get("_all_truncated_keys")) == truncated_key and own.get("_all_done_keys") == _DONE
    if truncated_key is None or not (limit is None or (has_one_group and "done" in entries)):
        return upstream(tensordict, next_tensordict)
    put(next_tensordict, key, count := count + (_ONE if count.is_cpu else 1))
    if limit is not None:
        is_over = (count >= limit) | entries.get(truncated_key, False)
        if counter.update_done:
            put(next_tensordict, "done", is_over | entries["done"])
        put(next_tensordict, truncated_key, is_over)
    return next_tensordict


@fix_function(FIX, "_step", RewardSum)
def _add_reward(adder: Any, upstream: Upstream, tensordict: Any, next_tensordict: Any) -> Any:
    if _SUM.holds(adder) and type(tensordict) is type(next_tensordict) is TensorDict:
        own = adder.__dict__
        reward = next_tensordict._tensordict.get(_only(own.get("_in_keys")))
        total = tensordict._tensordict.get(key := _only(own.get("_out_keys")))
        if type(reward) is type(total) is Tensor:
            put(next_tensordict, key, total + reward)
            return next_tensordict
    return upstream(tensordict, next_tensordict)


@fix_function(FIX, "_call", InitTracker)
def _mark_as_later(tracker: Any, upstream: Upstream, next_tensordict: Any) -> Any:
    if _TRACKER.holds(tracker) and type(next_tensordict) is TensorDict:
        key, parent = _only(tracker.__dict__.get("_init_keys")), tracker.__dict__.get("_parent")
        is_new = key is not None and key not in next_tensordict._tensordict
        if is_new and parent is not None and not parent.__dict__.get("_torchrl_native_autoreset"):
            flags = parent.output_spec._specs["full_done_spec"]
            shape = (*next_tensordict._batch_size, *flags["done"].shape[len(flags.shape) :])
            put(next_tensordict, key, torch.zeros(shape, dtype=torch.bool, device=next_tensordict._device or CPU))
            return next_tensordict
    return upstream(next_tensordict)


@fix_function(FIX, "_call", VecNorm)
def _normalise(norm: Any, upstream: Upstream, next_tensordict: Any) -> Any:
    if not (_NORM.holds(norm) and type(next_tensordict) is type(norm._td) is TensorDict):
        return upstream(next_tensordict)
    keys, entries, kept = norm.in_keys, next_tensordict._tensordict, norm._td._tensordict
    if next_tensordict._batch_size or keys != norm.out_keys or not all(_is_like(entries, kept, key) for key in keys):
        return upstream(next_tensordict)
    if (lock := norm.lock) is not None:
        lock.acquire()
    try:
        for key in keys:
            value, total, squares, count = entries[key], kept[f"{key}_sum"], kept[f"{key}_ssq"], kept[f"{key}_count"]
            if not norm.frozen:
                for statistic, news in ((total, value), (squares, value.pow(2)), (count, 1)):
                    statistic.mul_(norm.decay).add_(news)
            mean = total / count
            deviation = (squares / count - mean.pow(2)).clamp_min(norm.eps).sqrt().clamp_min(norm.eps)
            put(next_tensordict, key, (value - mean) / deviation)
    finally:
        if lock is not None:
            lock.release()
    return next_tensordict


def _is_like(entries: dict[str, Any], statistics: dict[str, Any], key: Any) -> bool:
    """Whether this entry has statistics already, of its own shape and on its device."""
    value, total = entries.get(key), statistics.get(f"{key}_sum")
    return type(value) is Tensor and total is not None and (value.shape, value.device) == (total.shape, total.device)
