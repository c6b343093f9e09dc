"""From one step to the next, for an env whose reward and done flags are flat."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase, is_tensor_collection
from torch import Tensor
from torchrl.envs.utils import _StepMDP, _terminated_or_truncated

from torchrl_devicefix.swap import Fix, StandIn

FLAGS = ("truncated", "done", "terminated")  # in the order of upstream's wrappers
NO_BATCH = torch.Size()
_new: Any = TensorDict.__new__
_OTHER_ATTRIBUTES = {  # of some other version of tensordict
    name: value
    for name, value in vars(TensorDict._new_unsafe({}, NO_BATCH)).items()
    if name not in ("_device", "_tensordict", "_batch_size", "_td_dim_names")
}

Advance = Callable[[Any, Any], tuple[Any, Any, Any] | None]
"""Steps an env. Returns the stepped tensordict, the next one, and whether it is done, or ``None`` to hand over."""


def assembled(entries: dict[str, Any], device: torch.device | None, shape: torch.Size = NO_BATCH) -> TensorDict:
    """A tensordict that takes over ``entries``, which are on ``device``, with no check and no copy."""
    tensordict = _new(TensorDict)
    tensordict._device, tensordict._tensordict, tensordict._batch_size = device, entries, shape
    tensordict._td_dim_names = None
    if _OTHER_ATTRIBUTES:
        vars(tensordict).update(_OTHER_ATTRIBUTES)
    return tensordict


def is_plain(tensordict: Any, shape: torch.Size = NO_BATCH) -> bool:
    """Whether the tensordict has this shape, and no names, mask of partial steps or outputs set in advance."""
    if type(tensordict) is not TensorDict or tensordict._batch_size != shape or (shape and tensordict._has_names()):
        return False
    entries = tensordict._tensordict
    return "next" not in entries and "_step" not in entries


def is_open(tensordict: TensorDict) -> bool:
    """Whether an entry that fits the tensordict may simply be put into its dict."""
    return not tensordict._is_locked and not hasattr(tensordict, "_consolidated")


def put(tensordict: TensorDict, key: Any, value: Tensor) -> None:
    """``tensordict.set`` for a flat key."""
    device = tensordict._device
    if tensordict._batch_size or (device is not None and device != value.device) or not is_open(tensordict):
        tensordict.set(key, value)
    else:
        tensordict._tensordict[key] = value


def step_mdp_gate(fix: Fix) -> StandIn:
    """For a fast path that calls ``next_root``."""
    return StandIn(fix, _StepMDP, "__call__", "_exclude", "_grab_and_place")


def has_loop_options(env: Any) -> str | None:
    state = env.__dict__
    if state.get("_compiled_step_and_maybe_reset") or state.get("_torchrl_native_autoreset"):
        return "the env is compiled, or resets by itself"
    return None


def next_root(step_mdp: Any, tensordict: TensorDict) -> TensorDict:
    """What upstream's ``step_mdp`` makes of a tensordict that has just been stepped."""
    entries, dropped = tensordict._tensordict, step_mdp.exclude_from_root
    root = {}
    for key, value in entries.items():
        if key not in dropped:
            root[key] = value if type(value) is Tensor or not is_tensor_collection(value) else step_copy(value)
        elif dropped[key] is not None:  # only a part of it is dropped
            return step_mdp(tensordict)
    following = assembled(root, tensordict._device, tensordict._batch_size)
    outputs = entries["next"]._tensordict
    for key, nested in step_mdp.keys_from_next.items():
        if type(value := outputs.get(key)) is Tensor and nested is None:
            root[key] = value
        else:
            step_mdp._grab_and_place({key: nested}, entries["next"], following, step_mdp._allow_absent_keys)
    return following


def step_copy(step: Any) -> Any:
    """``step.copy()``. The policy, a transform or the caller may keep or edit the original."""
    if type(step) is not TensorDict or step._has_names():
        return step.copy()
    entries = step._tensordict.copy()
    for key, value in entries.items():
        if type(value) is not Tensor:
            if type(value) is not TensorDict:
                return step.copy()
            entries[key] = step_copy(value)
    return assembled(entries, step._device, step._batch_size)


def wants_plain_loop(options: dict[str, Any]) -> bool:
    """Whether these arguments of ``_rollout_stop_early`` leave nothing to do but act and step."""
    special = ("break_when_all_done", "auto_cast_to_device", "storing_device")
    return options["callback"] is None and not any(options[name] for name in special)


def until_done(env: Any, advance: Advance, options: dict[str, Any]) -> list[TensorDictBase]:
    steps: list[TensorDictBase] = []
    start, policy, max_steps = options["tensordict"], options["policy"], options["max_steps"]
    run_episode(env, advance, start, policy, max_steps, lambda step: steps.append(step_copy(step)))
    return steps


def run_episode(
    env: Any, advance: Advance, tensordict: Any, policy: Any, max_steps: int, keep: Callable[[Any], None]
) -> None:
    for _ in range(max_steps):
        if (acted := policy(tensordict)) is not tensordict:
            tensordict.update(acted)
        stepped, tensordict, done = advance(env, tensordict) or _advance_with_upstream(env, tensordict)
        keep(stepped)
        if done:
            break


def _advance_with_upstream(env: Any, tensordict: Any) -> tuple[Any, Any, Any]:
    stepped = env.step(tensordict)
    root = env._step_mdp(stepped)
    if env._post_step_mdp_hooks is not None:
        stepped, root = env._post_step_mdp_hooks(stepped, root)
    return stepped, root, _terminated_or_truncated(root, env.full_done_spec, key=None)
