"""Gymnasium's adapter to the fast step. Envs, wrappers and info readers are called as upstream calls them."""

from __future__ import annotations

import warnings
from itertools import compress
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor, from_numpy
from torch.utils import _device
from torchrl.data import Categorical, OneHot, TensorSpec, tensor_specs
from torchrl.envs import GymLikeEnv
from torchrl.envs.libs import gym as stock

from torchrl_devicefix.envs.stepping.adapter import Adapter
from torchrl_devicefix.envs.stepping.output_pool import SpareOutputs
from torchrl_devicefix.envs.stepping.stepper import ARRAY_SPECS, HOST, NUMPY_DTYPES, DirectStepper, Step
from torchrl_devicefix.envs.stepping.transitions import FLAGS
from torchrl_devicefix.swap import Fix, StandIn, Upstream, fix, shared
from torchrl_devicefix.swap.overrides import stock_attribute

FIX = Fix(
    "gym.fast_step",
    "A step of a Gymnasium env costs several times the simulator's, and uploads each entry by itself.",
    remedy="It skips the generic checks and uploads once, with the same results.",
    after="torchrl.envs.libs.gym",
)
_READERS = ("read_action", "read_done", "read_obs", "_read_obs_eager", "read_reward", "_read_reward_eager")
_SPECS = StandIn(FIX, stock.GymWrapper, "action_spec", "full_action_spec", "observation_spec", "reward_spec")
_INHERITED = StandIn(FIX, GymLikeEnv, "read_action")  # which GymWrapper's calls
StandIn(FIX, TensorSpec, "_encode_eager")  # for the review of its source
_STOCK_ENCODE = stock_attribute(TensorSpec, "_encode_eager")
_ARRAY_ACTIONS = StandIn(FIX, TensorSpec, "to_numpy")
_ONE_HOT_ACTIONS = StandIn(FIX, OneHot, "to_numpy")
_LOOK_UP = StandIn(FIX, stock.GymWrapper, "__dir__", wraps=("__getattr__",))
_REGISTRIES = ("_modules", "_parameters", "_buffers")
_BOOLS = {bool, np.bool_}
_NUMBERS = {float, int, np.float64, np.float32}
_COUNTS = {torch.bool, torch.int64}
_LARGEST_EXACT = float(1 << 24)  # numpy and torch may differ in how they round or refuse a larger reward

_Frame = tuple[Any, Any, Any, Any]
"""The last observation, the sum of the rewards, the flags and the info.

The flags are the names of those that are set, or a dict of tensors if the env gave anything but booleans.
"""


class _Stepper(DirectStepper):
    def __init__(self, env: Any) -> None:
        super().__init__(env)
        observation: Any = next(iter(env.observation_spec.items()), (None, None))
        if self.objection is not None or observation[1] is None or not _SPECS.holds(env):
            self.objection = self.objection or "the env has no observation, or its class computes its specs"
            return
        self._key, self._observation_spec = observation  # where an observation goes that is no dict
        self._action_spec, self._reward_spec = env.full_action_spec[self.action_key], env.reward_spec
        self._groups = (env.full_action_spec._specs, env.observation_spec._specs, env.full_reward_spec._specs)
        self._details = self._read_details()

        actions = self._action_spec
        self._takes_an_index = isinstance(env.action_spec, OneHot | Categorical) and not env._is_batched
        self._takes_an_array = type(actions) in ARRAY_SPECS and _ARRAY_ACTIONS.holds(actions)
        is_one_hot = type(actions) is OneHot and not actions.use_register and _ONE_HOT_ACTIONS.holds(actions)
        self._takes_the_hot_index = is_one_hot and self._takes_an_index
        self._array = _array_for(self._observation_spec)
        is_usual = _array_for(self._reward_spec) == ((1,), np.float32, (4,))
        self._plain_rewards = _NUMBERS if is_usual else set()
        self._spares = SpareOutputs(self._key, self.device)

    def is_current(self, env: Any) -> bool:
        if self.objection is not None:
            return super().is_current(env)
        actions, observations, rewards = self._groups  # a script can edit these without emptying torchrl's cache
        return (
            env._env is self._simulator
            and env._device == self.device
            and actions.get(self.action_key) is self._action_spec
            and observations.get(self._key) is self._observation_spec
            and rewards.get("reward") is self._reward_spec
            and self._read_details() == self._details
        )

    def _read_details(self) -> tuple[Any, ...]:
        seen, paid = self._observation_spec, self._reward_spec
        return self._action_spec.to_numpy, seen.encode, seen.dtype, seen.shape, paid.encode, paid.dtype, paid.shape

    def act(self, env: Any, action: Tensor) -> Step:
        is_array = self._takes_an_array and action.dtype in NUMPY_DTYPES
        native = action.numpy(force=True) if is_array else self._native(action)
        observation, reward, flags, _ = frame = self._simulate(env, native)
        if flags or not self.on_host or not self._needs_no_encoding(env, observation, reward):
            return self._outputs(env, frame)
        return self._spares.filled(observation, reward), True

    def act_into(self, env: Any, action: np.ndarray, rows: dict[str, np.ndarray], index: int) -> Any:
        native = action if self._takes_an_array else self._native(from_numpy(action))
        observation, reward, flags, _ = frame = self._simulate(env, native)
        if type(flags) is dict or not self._needs_no_encoding(env, observation, reward):
            return self._outputs(env, frame)[0]
        rows[self._key][index], rows["reward"][index] = observation, reward
        for flag in flags:
            rows[flag][index] = True
        return None

    def _native(self, action: Tensor) -> Any:
        if self._takes_the_hot_index and action.dtype in _COUNTS and action.ndim == 1:
            return (values := action.tolist()).index(max(values))
        array = self._action_spec.to_numpy(action, safe=False)
        return int(array) if self._takes_an_index and array.size == 1 else array

    def _simulate(self, env: Any, action: Any) -> _Frame:
        total = 0
        flags: Any
        for _ in range(env.wrapper_frame_skip):
            observation, reward, terminated, truncated, done, info = env._output_transform(env._env.step(action))
            if reward is not None:
                total = total + reward
            if done is False and terminated is False and truncated is False:
                flags = ()
                continue
            if type(done) in _BOOLS and type(terminated) in _BOOLS and type(truncated) in _BOOLS:
                flags = tuple(compress(FLAGS, (truncated, done, terminated)))
                has_ended = done
            else:
                terminated, truncated, done, has_ended = env.read_done(terminated, truncated, done)
                flags = {"truncated": truncated, "done": done, "terminated": terminated}
            if has_ended:
                break
        return observation, total, flags, info

    def _needs_no_encoding(self, env: Any, observation: Any, reward: Any) -> bool:
        """Whether the specs would take both as they are, and nothing reads the info."""
        return (
            type(observation) is np.ndarray
            and (observation.shape, observation.dtype, observation.strides) == self._array
            and type(reward) in self._plain_rewards
            and -_LARGEST_EXACT < reward < _LARGEST_EXACT
            and not env._info_dict_reader
        )

    def _outputs(self, env: Any, frame: _Frame) -> Step:
        observation, reward, flags, info = frame
        is_plain = type(reward) in self._plain_rewards and -_LARGEST_EXACT < reward < _LARGEST_EXACT
        reward = from_numpy(np.array((reward,), np.float32)) if is_plain else env.read_reward(reward)
        if type(observation) is np.ndarray and type(self._observation_spec) in ARRAY_SPECS:
            entries = {self._key: self._observation_spec.encode(observation, ignore_device=True)}
        else:
            entries = env.read_obs(observation)
        entries["reward"] = reward
        for flag in FLAGS:
            entries[flag] = flags[flag] if type(flags) is dict else from_numpy(np.array((flag in flags,)))
        if type(flags) is not dict and _are_host_tensors(entries):
            outputs = self.delivered(env, dict(entries), flags)
        else:
            outputs, is_plain = TensorDict(entries, batch_size=()), False
            outputs = outputs if self.device is None else outputs.to(self.device)
        if env._info_dict_reader and info is not None:
            return _read_info(env, info, outputs), False
        return outputs, is_plain and not flags


def _array_for(spec: Any) -> tuple[Any, ...] | None:
    """The shape, dtype and strides of an array that the spec's ``encode`` would only wrap in a tensor."""
    # A spec keeps the method that it was built with, unless a script or memoize_encode gives it another.
    is_plain = type(spec) in ARRAY_SPECS and getattr(spec.encode, "__func__", None) is _STOCK_ENCODE
    if not is_plain or spec.dtype not in NUMPY_DTYPES or min(spec.shape, default=1) < 1:
        return None
    array = np.empty(spec.shape, NUMPY_DTYPES[spec.dtype])
    return array.shape, array.dtype, array.strides


def _are_host_tensors(entries: Any) -> bool:
    for key, value in entries.items():
        if type(value) is not Tensor or not value.is_cpu or type(key) is not str:
            return False
    return True


def _read_info(env: Any, info: Any, outputs: Any) -> Any:
    if not isinstance(info, dict):
        message = f"Expected info to be a dictionary but got a {type(info)} with values {str(info)[:100]}."
        warnings.warn(message, stacklevel=1)
        return outputs
    for reader in env._info_dict_reader:
        if (replaced := reader(info, outputs)) is not None:
            outputs = replaced
    return outputs


def _has_options(env: Any) -> str | None:
    if tensor_specs._CHECK_SPEC_ENCODE or _device.CURRENT_DEVICE not in HOST:
        return "torchrl is checking every value against its spec, or torch has a default device"
    return None if env._convert_actions_to_numpy else "the env passes actions as tensors"


_ADAPTER = Adapter(FIX, stock.GymWrapper, _Stepper, "_step", *_READERS, also=(_INHERITED,), unless=_has_options)


def _look_up(env: Any, upstream: Upstream, name: str) -> Any:
    """Upstream lists and sorts all attributes twice, and transforms such as EndOfLifeTransform ask at every step."""
    if not _LOOK_UP.holds(env) or name.startswith("__") or hasattr(type(env), name):
        return upstream(name)
    own = env.__dict__
    if "_env" not in own or name in own or any(name in own.get(kind, ()) for kind in _REGISTRIES):
        return upstream(name)
    return getattr(own["_env"], name)


@shared(**_ADAPTER.overrides(), __getattr__=fix(FIX)(_look_up))
class _FastStep(stock.GymWrapper):
    pass
