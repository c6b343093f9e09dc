"""torchrl's part of a batch's step: from the vector env's arrays to a tensordict, with no generic checks."""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch.utils import _device
from torchrl.data import tensor_specs
from torchrl.envs import GymLikeEnv
from torchrl.envs.gym_like import default_info_dict_reader
from torchrl.envs.libs import gym as stock

from torchrl_devicefix.devices.backends import CPU
from torchrl_devicefix.devices.packing import upload_packed
from torchrl_devicefix.envs.gym.batch.making import FIX
from torchrl_devicefix.envs.stepping.flags import note_uploaded_flags
from torchrl_devicefix.envs.stepping.stepper import ARRAY_SPECS, FLAGS, NUMPY_DTYPES
from torchrl_devicefix.envs.stepping.transitions import assembled
from torchrl_devicefix.swap import StandIn, Upstream, fix
from torchrl_devicefix.workers.gym_layers import is_threaded

_Layout = tuple[tuple[int, ...], np.dtype[Any]]


def _has_options(env: Any) -> str | None:
    own = env.__dict__
    if tensor_specs._CHECK_SPEC_ENCODE or not own["_convert_actions_to_numpy"]:
        return "torchrl is checking every value against its spec, or the env passes actions as tensors"
    readers = own["_info_dict_reader"]
    if len(readers) != 1 or type(readers[0]) is not stock.terminal_obs_reader or not readers[0]._final_validated:
        return "the env has an info reader of the script's"
    return None if _device.CURRENT_DEVICE is None else "torch has a default device"


_STEP = StandIn(
    FIX,
    stock.GymEnv,
    *("read_action", "read_done", "read_obs", "_read_obs_eager", "read_reward", "_read_reward_eager"),
    wraps=("_step",),
    also=(
        *(StandIn(FIX, reader, "__call__") for reader in (stock.terminal_obs_reader, default_info_dict_reader)),
        StandIn(FIX, GymLikeEnv, "read_action"),
    ),
    unless=_has_options,
)


class Plan(NamedTuple):
    """What follows from the specs. It lasts as long as ``step_mdp`` is the env's, and ``info_spec`` its reader's."""

    step_mdp: Any
    info_spec: Any
    observation: np.dtype[Any]
    reward: np.dtype[Any]
    info: dict[str, _Layout]
    final: dict[str, _Layout]


_plans: weakref.WeakKeyDictionary[Any, Plan] = weakref.WeakKeyDictionary()


class _BatchStep(GymLikeEnv):
    """On the base class, so that it runs within whatever wraps ``GymWrapper._step``."""

    @fix(FIX)
    def _step(self, upstream: Upstream, tensordict: TensorDictBase) -> TensorDictBase:
        own = self.__dict__
        if not (own["_batch_size"] and is_threaded(own.get("_env")) and type(self) is stock.GymEnv):
            return upstream(tensordict)
        is_plain = type(tensordict) is TensorDict and tensordict._batch_size == own["_batch_size"]
        action = tensordict._get_str("action", None) if is_plain else None
        if type(action) is not torch.Tensor or action.dtype not in NUMPY_DTYPES or (plan := plan_for(self)) is None:
            return upstream(tensordict)
        return _outputs(self, plan, action.numpy(force=True))


def stepped(env: Any, plan: Plan, action: np.ndarray) -> dict[str, np.ndarray]:
    """The entries of the outputs, less the final ones."""
    own, reward = env.__dict__, 0
    for _ in range(own["wrapper_frame_skip"]):
        observation, last, terminated, truncated, done, info = env._output_transform(own["_env"].step(action))
        reward = reward + last
        if np.count_nonzero(done):
            break
    return {
        "observation": np.asarray(observation, plan.observation),
        "reward": np.asarray(reward, plan.reward).reshape(-1, 1),
        **{key: rows.reshape(-1, 1) for key, rows in zip(FLAGS, (truncated, done, terminated), strict=True)},
        **{key: info[key] if key in info else np.zeros(*layout) for key, layout in plan.info.items()},
    }


def _outputs(env: Any, plan: Plan, action: np.ndarray) -> TensorDict:
    own, arrays = env.__dict__, stepped(env, plan, action)
    # A worker reports no final observation in the mode that torchrl leaves it in.
    tensors = list(map(torch.from_numpy, (*arrays.values(), *(np.zeros(*layout) for layout in plan.final.values()))))
    device, shape = own["_device"], own["_batch_size"]
    if device is not None and device != CPU:
        tensors = upload_packed(tensors, device)
        note_uploaded_flags(env, [(tensors[2 + at], bool(arrays[key].any())) for at, key in enumerate(FLAGS)])
    entries: dict[str, Any] = dict(zip(arrays, tensors, strict=False))
    entries["final"] = assembled(dict(zip(plan.final, tensors[len(arrays) :], strict=True)), device, shape)
    return assembled(entries, device, shape)


def plan_for(env: Any) -> Plan | None:
    if not (env.__dict__.get("_is_spec_locked") and _STEP.holds(env)):  # torchrl unlocks them while it builds the env
        return None
    plan, reader = _plans.get(env), env._info_dict_reader[0]
    if plan is None or plan.step_mdp is not env._cache.get("_step_mdp") or plan.info_spec is not reader._info_spec:
        if not _has_usual_specs(env, reader):
            _STEP.decline("the script has changed the env's specs")
            return None
        plan = _plans[env] = Plan(
            env._step_mdp,
            reader._info_spec,
            NUMPY_DTYPES[env.observation_spec["observation"].dtype],
            NUMPY_DTYPES[env.reward_spec.dtype],
            {key: _layout(reader.info_spec[key]) for key in reader.keys},
            {key: _layout(spec) for key, spec in reader.info_spec["final"].items()},
        )
    return plan


def _has_usual_specs(env: Any, reader: Any) -> bool:
    key, observation = next(iter(env.observation_spec.items(True, True)))
    if key != "observation" or env.action_keys != ["action"] or env.reward_keys != ["reward"] or reader.name != "final":
        return False
    return (
        all(type(spec) in ARRAY_SPECS for spec in (observation, env.reward_spec, env.action_spec))
        and (observation.shape, env.reward_spec.shape) == (env._env.observation_space.shape, (*env.batch_size, 1))
        and all(
            spec.dtype in NUMPY_DTYPES for spec in (observation, env.reward_spec, *reader.info_spec.values(True, True))
        )
        and all(key in reader.info_spec for key in reader.keys)
    )


def _layout(spec: Any) -> _Layout:
    return tuple(spec.shape), NUMPY_DTYPES[spec.dtype]
