"""Rollouts. One with random actions stays in numpy, and makes its tensors once, at the end."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase, lazy_legacy
from torchrl.envs.libs import dm_control as stock
from torchrl.envs.utils import _make_compatible_policy, check_env_specs

from torchrl_devicefix.devices.packing import upload_packed
from torchrl_devicefix.envs.dm_control.fast.step import ADAPTER, is_dm_control
from torchrl_devicefix.envs.dm_control.fast.stepper import FIX, Stepper, raised_flags
from torchrl_devicefix.envs.stepping import transitions
from torchrl_devicefix.envs.stepping.random_action import RandomActions
from torchrl_devicefix.envs.stepping.stacking import Steps
from torchrl_devicefix.envs.stepping.transitions import FLAGS
from torchrl_devicefix.simulation.watch import has_stepped, stepping
from torchrl_devicefix.swap import Upstream, fix
from torchrl_devicefix.swap.steering import is_called_by

_RANDOM = RandomActions(FIX, is_dm_control)
_ROLLOUT = ADAPTER.loop_gate(
    *("step_and_maybe_reset", "_rollout_stop_early", "_rollout_nonstop", "rand_action", "reset", "_reset"),
    wraps=("rollout",),
)

# A fast rollout takes any value of the first options, and only these values of the others.
_FREE_OPTIONS = ("break_when_any_done", "return_contiguous", "trust_policy")
_DEFAULTS = {
    **dict.fromkeys(("actions", "tensordict", "out", "storing_device", "break_when_all_done")),
    **dict.fromkeys(("auto_cast_to_device", "set_truncated", "set_state"), False),
    "auto_reset": True,
}


class _FastRollout(stock.DMControlWrapper):
    @fix(FIX)
    def rollout(
        self, upstream: Upstream, max_steps: int, policy: Any = None, callback: Any = None, **options: Any
    ) -> TensorDictBase:
        is_plain = callback is None and type(max_steps) is int and max_steps > 0 and _are_plain(options)
        is_plain = is_plain and (has_stepped(self) or not is_called_by(check_env_specs))  # a trial is seen further down
        if is_plain and self._post_step_mdp_hooks is None and (stepper := ADAPTER.stepper_for(self, _ROLLOUT)):
            stop_early = (stop := options.get("break_when_any_done")) is None or bool(stop)
            if policy is None:
                if stepper.action_is_array and _RANDOM.composite.holds(self.full_action_spec):
                    return _random_rollout(self, stepper, max_steps, stop_early)
            elif stop_early and options.get("return_contiguous", False) is False:
                return _policy_rollout(self, policy, max_steps, options.get("trust_policy", False))
        return upstream(max_steps, policy, callback, **options)


def _are_plain(options: dict[str, Any]) -> bool:
    return not lazy_legacy() and all(
        name in _FREE_OPTIONS or (name in _DEFAULTS and value is _DEFAULTS[name]) for name, value in options.items()
    )


def _policy_rollout(env: Any, policy: Any, max_steps: int, trust_policy: bool) -> TensorDictBase:
    policy = _make_compatible_policy(policy, env.observation_spec, env=env, fast_wrap=True, trust_policy=trust_policy)
    steps = Steps(env.device)
    transitions.run_episode(env, ADAPTER.advance, env.reset(), policy, max_steps, steps.add)
    return steps.stacked().refine_names(..., "time")


def _random_rollout(env: Any, stepper: Stepper, max_steps: int, stop_early: bool) -> TensorDict:
    starts = {0: env.reset()}
    spec = env.full_action_spec[stepper.action_key]
    draw_on_host = _RANDOM.host_sampler(env, spec)
    actions, rows, ends = [], [], {}
    for index in range(max_steps):
        action: Any = spec.rand() if draw_on_host is None else draw_on_host()
        actions.append(action)
        native = action.numpy(force=True) if draw_on_host is None else action
        time_step, reward = stepping(env, stepper.simulate, env, native)
        rows.append(stepper.read(time_step, reward))
        if raised := raised_flags(time_step):
            ends[index] = raised
            if stop_early:
                break
            if index + 1 < max_steps:
                starts[index + 1] = env.reset()

    length = len(actions)
    columns = {key: np.array([row[key] for row in rows]) for key in rows[0]}
    del rows  # pixels are large
    for flag in FLAGS:
        columns[flag] = np.zeros((length, 1), bool)
        columns[flag][[index for index, raised in ends.items() if flag in raised]] = True
    outputs = {key: torch.from_numpy(column) for key, column in columns.items()}
    if stepper.device is not None and not stepper.on_host:
        outputs = dict(zip(outputs, upload_packed(list(outputs.values()), stepper.device), strict=True))

    # Each step starts from the outputs of the one before it, or from a reset.
    inputs = {key: outputs[key].roll(1, 0) for key in starts[0].keys()}  # noqa: SIM118
    for index, start in starts.items():
        for key, column in inputs.items():
            column[index] = start[key]
    inputs[stepper.action_key] = torch.stack(actions) if draw_on_host is None else torch.from_numpy(np.array(actions))
    shape = torch.Size([length])
    inputs["next"] = TensorDict._new_unsafe(outputs, shape, stepper.device)
    return TensorDict._new_unsafe(inputs, shape, stepper.device).refine_names("time")
