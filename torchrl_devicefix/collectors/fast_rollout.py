"""A Collector's stepping loop for the common options, with less bookkeeping and fewer copies between devices."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from tensordict import LazyStackedTensorDict, TensorDict, TensorDictBase
from torchrl.collectors import Collector
from torchrl.envs.utils import set_exploration_type

from torchrl_devicefix.collectors.devices import spreads_entries
from torchrl_devicefix.collectors.resume import within_a_batch
from torchrl_devicefix.devices.backends import CPU, stages_uploads
from torchrl_devicefix.devices.step_mover import StepMover
from torchrl_devicefix.envs.stepping.flags import is_any_set
from torchrl_devicefix.envs.stepping.transitions import is_open, step_copy
from torchrl_devicefix.swap import Fix, StandIn, Upstream, fix

FIX = Fix(
    "collectors.fast_rollout",
    "A collector spends much of a step on bookkeeping, and copies each entry to the policy's device by itself.",
    remedy="It has a leaner loop and packs its copies, with the same results.",
)


def _has_rare_options(collector: Any) -> str | None:
    if collector.replay_buffer is not None and not (collector._ignore_rb or collector.extend_buffer):
        return "the collector writes each step to its buffer"
    for option in ("interruptor", "compiled_policy", "cudagraphed_policy", "no_cuda_sync"):
        if getattr(collector, option):
            return f"the collector has {option}"
    return None if type(collector._carrier) is TensorDict else "the env's data is not a plain TensorDict"


_ROLLOUT = StandIn(FIX, Collector, "rollout", "_update_traj_ids", unless=_has_rare_options)


class CollectorFastRollout(Collector):
    @fix(FIX)
    def rollout(self, upstream: Upstream) -> TensorDictBase:
        if not _ROLLOUT.holds(self):
            return upstream()
        with within_a_batch(self), getattr(self, "_following_policy", contextlib.nullcontext)(), torch.no_grad():
            if self.pre_collect_hook is not None:
                self.pre_collect_hook()
            if self.reset_at_each_iter:
                self._carrier.update(self.env.reset())
                self._start_new_trajectories()
            with set_exploration_type(self.exploration_type):
                steps = _collect(self)
            return self._maybe_set_truncated(_stack(self, steps))


def _collect(collector: Any) -> list[TensorDictBase]:
    env, storing_device = collector.env, collector.storing_device
    env_device = collector.env_device if collector._cast_to_env_device else None
    frames = collector._carrier.numel()
    done_keys = _deciding_done_keys(env)
    steps = []
    for _ in range(collector.frames_per_batch):
        carrier, mover = collector._carrier, StepMover()
        _act(collector, carrier, mover)
        stepped, following = env.step_and_maybe_reset(
            carrier if env_device is None else mover.move(carrier, env_device)
        )
        outcome = stepped._get_str("next", None)
        if stepped is not carrier:
            carrier.set("next", outcome.clear_device_() if collector._carrier_has_no_device else outcome)
        collector._record_stepped_frames(frames)
        step = carrier.exclude(*collector._compact_next_keys) if collector._compact_next_keys else carrier
        steps.append(step if storing_device is None else mover.move(step, storing_device))

        collector._carrier = following.clear_device_() if collector._carrier_has_no_device else following
        if collector.track_traj_ids:
            _carry_ids_over(carrier, following)
            if _may_have_ended(env, outcome, done_keys):
                collector._update_traj_ids(stepped)
    return steps


def _act(collector: Any, carrier: TensorDictBase, mover: StepMover) -> None:
    """Write the action, and whatever else the policy makes, into the carrier."""
    device = collector.policy_device
    if collector._should_use_random_frames():
        collector.env.rand_action(carrier)
        if spreads_entries(collector):
            carrier.clear_device_()  # or a nested action would be cast back
            carrier.update(mover.move(carrier.select(*collector._policy_output_keys, strict=False), device))
        return
    inputs = carrier
    if device is not None and collector._cast_to_policy_device:
        # The action's way back to a host env waits for the upload too.
        inputs = mover.move(carrier, device, wait=collector.env_device != CPU and not stages_uploads(device))
    with collector._weight_update_lock:
        outputs = collector._wrapped_policy(inputs)
    if outputs is not carrier:
        carrier.update(outputs, keys_to_update=list(collector._policy_output_keys))


def _carry_ids_over(carrier: TensorDictBase, following: TensorDictBase) -> None:
    """Give the next step a shallow copy of the ``collector`` entry, without the checks that it has passed before."""
    ids = carrier._get_str("collector", None)
    plain = (
        type(following) is type(ids) is TensorDict and following._batch_size == ids._batch_size and not ids._has_names()
    )
    if plain and following._device in (None, ids._device) and is_open(following) and not following._has_names():
        following._tensordict["collector"] = step_copy(ids)
    else:
        following.set("collector", ids.copy())


def _deciding_done_keys(env: Any) -> tuple[str, ...] | None:
    """The flags that tell whether an episode has ended, unless some are nested."""
    return tuple(env.done_keys) if all(isinstance(key, str) for key in env.done_keys) else None


def _may_have_ended(env: Any, outcome: TensorDictBase, done_keys: tuple[str, ...] | None) -> bool:
    if (
        done_keys is None
        or type(outcome) is not TensorDict
        or not all(map(outcome._tensordict.__contains__, done_keys))
    ):
        return True
    return is_any_set(env, outcome, done_keys)


def _stack(collector: Any, steps: list[TensorDictBase]) -> TensorDictBase:
    if collector._use_buffers:
        buffer = collector._final_rollout
        if _fill(buffer, steps, buffer.ndim - 1):
            return buffer
        with contextlib.suppress(RuntimeError):
            return torch.stack(steps, buffer.ndim - 1, out=buffer)
        with buffer.unlock_():  # only if need be, since that unmarks a shared buffer
            return torch.stack(steps, buffer.ndim - 1, out=buffer)
    if collector.replay_buffer is not None and not collector._ignore_rb:
        return LazyStackedTensorDict.lazy_stack(steps, dim=-1)  # the storage stacks straight into its own memory
    return TensorDict.maybe_dense_stack(steps, dim=-1).refine_names(..., "time")


def _fill(buffer: TensorDictBase, steps: list[Any], dim: int) -> bool:
    """Stack into the buffer's entries. Returns false if it meets anything but plain tensors and tensordicts."""
    if type(buffer) is not TensorDict or set(map(type, steps)) != {TensorDict}:
        return False
    rows = [step._tensordict for step in steps]
    for key, entry in buffer._tensordict.items():
        column = [row.get(key) for row in rows]
        kinds = set(map(type, column))
        if kinds == {torch.Tensor} and isinstance(entry, torch.Tensor):
            torch.stack(column, dim, out=entry)
        elif kinds != {type(None)} and not _fill(entry, column, dim):
            return False
    return True
