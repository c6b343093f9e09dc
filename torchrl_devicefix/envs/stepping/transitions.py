"""From one step to the next, for an env with no nested keys."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase, is_tensor_collection
from torch import Tensor
from torchrl.envs.utils import _StepMDP, _terminated_or_truncated

from torchrl_devicefix.swap import Fix, StandIn

NO_BATCH = torch.Size()
_new = TensorDict.__new__
_EMPTY = vars(TensorDict._new_unsafe({}, NO_BATCH))

Advance = Callable[[Any, Any], tuple[Any, Any, Any] | None]
"""Steps an env. Returns the stepped tensordict, the next one, and whether it is done, or ``None`` to hand over."""


def assembled(entries: dict[str, Any], device: torch.device | None, shape: torch.Size = NO_BATCH) -> TensorDict:
    """A tensordict that takes over ``entries``, which are on ``device``, with no check and no copy."""
    tensordict = _new(TensorDict)
    tensordict.__dict__ = {**_EMPTY, "_tensordict": entries, "_device": device, "_batch_size": shape}
    return tensordict


def is_plain(tensordict: Any, shape: torch.Size = NO_BATCH) -> bool:
    """Whether the tensordict has this shape, and no names, mask of partial steps or outputs set in advance."""
    if type(tensordict) is not TensorDict or tensordict._batch_size != shape or (shape and tensordict._has_names()):
        return False
    entries = tensordict._tensordict
    return "next" not in entries and "_step" not in entries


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
    outputs = entries["next"]._tensordict
    for key in step_mdp.keys_from_next:
        if type(value := outputs.get(key)) is not Tensor:  # such as a key that a transform writes only at reset
            return step_mdp(tensordict)
        root[key] = value
    return assembled(root, tensordict._device, tensordict._batch_size)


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
