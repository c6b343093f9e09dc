"""Specs and data for any dm_env environment, on the env's device and in its dtype."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torchrl.data import NonTensor, TensorSpec
from torchrl.envs.libs import dm_control as stock

from torchrl_devicefix.devices.backends import is_accelerator
from torchrl_devicefix.devices.specs import place
from torchrl_devicefix.envs.dm_control.building import structures
from torchrl_devicefix.state.classes import is_a
from torchrl_devicefix.swap import Fix, Upstream, fix

FIX = Fix(
    "dm_control.specs",
    "There is no dtype option, a device without float64 fails, and so do many dm_env specs.",
    remedy="`dtype=torch.float32` gives float32 specs and data, and is the default on a device without float64. Any"
    " dm_env spec converts.",
    after="torchrl.envs.libs.dm_control",
)
_FLOAT_DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


class _Specs(stock.DMControlWrapper):
    @fix(FIX)
    def _build_env(self, upstream: Upstream, *args: Any, **kwargs: Any) -> Any:
        self.__dict__["_float_dtype"] = parse_dtype(kwargs.get("dtype"))
        self.__dict__["_categorical_action_encoding"] = bool(kwargs.get("categorical_action_encoding"))
        return upstream(*args, **kwargs)

    @fix(FIX)
    def _make_specs(self, upstream: Upstream, env: Any) -> None:
        dtype = self.__dict__["_float_dtype"] = dtype_for(self.device, self.__dict__.get("_float_dtype"))
        simulator = self._env
        native = self.__dict__["_native_specs"] = {
            "observation": structures.observation_entries(simulator.observation_spec()),
            "reward": simulator.reward_spec(),
            "action": simulator.action_spec(),
        }
        digestible = functools.partial(_digestible, narrow=dtype not in (None, torch.float64))
        observation = structures.as_dicts(native["observation"], digestible)
        action = structures.as_dicts(structures.action_entries(native["action"]), digestible)
        reward = digestible(_one_reward_spec(native["reward"]))
        # Upstream asks self._env for the specs.
        self.__dict__["_env"] = SimpleNamespace(
            observation_spec=lambda: observation, reward_spec=lambda: reward, action_spec=lambda: action
        )
        try:
            upstream(env)
        finally:
            self.__dict__["_env"] = simulator
        if self.__dict__.get("_categorical_action_encoding"):
            convert = functools.partial(
                stock._dmcontrol_to_torchrl_spec_transform, device=self.device, categorical_discrete_encoding=True
            )
            self.observation_spec, self.action_spec = convert(observation), convert(action)
        if texts := [key for key, spec in _items(native["observation"]) if is_a(spec, "dm_env.specs", "StringArray")]:
            self.observation_spec = self.observation_spec.clone().update(
                {key: NonTensor(shape=self.batch_size, device=self.device, example_data="") for key in texts}
            )

    @fix(FIX)
    def _output_transform(self, upstream: Upstream, timestep_tuple: Any) -> tuple[Any, ...]:
        observation, reward, *rest = upstream(timestep_tuple)
        native = self.__dict__.get("_native_specs")
        if native is not None:
            # A copy, because upstream writes into the dict and makes tensors over the arrays' memory.
            observation = structures.follow_spec(native["observation"], structures.observation_entries(observation))
            if reward is not None and structures.is_nest(native["reward"]):
                reward = _one_reward(native["reward"], reward)
        return observation, reward, *rest

    @fix(FIX)
    def read_action(self, upstream: Upstream, action: Any) -> Any:
        spec = converted_action_spec(self)
        if spec is None:
            return upstream(action)
        if self.__dict__.get("_float_dtype") is torch.bfloat16:  # which numpy lacks
            action = structures.as_dicts(action, lambda part: part.float() if part.is_floating_point() else part)
        action = upstream(action)
        if structures.action_entries(spec) is not spec and isinstance(action, Mapping):
            action = action["action"]
        return structures.native_value(spec, action)

    @fix(FIX)
    def __setattr__(self, upstream: Upstream, key: str, value: Any) -> None:  # type: ignore[misc]
        dtype = self.__dict__.get("_float_dtype")
        if dtype is not None and key.endswith(("_spec", "_spec_unbatched")) and isinstance(value, TensorSpec):
            value = place(value, dtype=dtype)
        upstream(key, value)

    @fix(FIX)
    def to(self, upstream: Upstream, *args: Any, **kwargs: Any) -> Any:
        device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
        if device is None and dtype is None:
            return self
        cast(self, dtype_for(device or self.device, parse_dtype(dtype) or self.__dict__.get("_float_dtype")))
        return self if device is None else upstream(device)

    @fix(FIX)
    def float(self, upstream: Upstream) -> Any:
        cast(self, torch.float32)
        return upstream()

    @fix(FIX)
    def double(self, upstream: Upstream) -> Any:
        cast(self, dtype_for(self.device, torch.float64))
        return upstream()


def parse_dtype(dtype: Any) -> torch.dtype | None:
    """Take a name too, since a config file cannot hold a dtype."""
    parsed: Any = getattr(torch, dtype.removeprefix("torch."), dtype) if isinstance(dtype, str) else dtype
    if parsed is not None and not any(parsed is known for known in _FLOAT_DTYPES):
        raise ValueError(f"dtype must be a floating-point torch dtype, such as torch.float32, but got {dtype!r}.")
    return parsed


def converted_action_spec(env: Any) -> Any:
    """The simulator's action spec, if torchrl's actions differ from it in structure, shape or dtype."""
    spec = env.__dict__.get("_native_specs", {}).get("action")
    differs = spec is not None and (structures.is_nest(spec) or not spec.shape or env.__dict__.get("_float_dtype"))
    return spec if differs else None


def dtype_for(device: torch.device | None, wanted: torch.dtype | None) -> torch.dtype | None:
    if wanted not in (None, torch.float64) or not is_accelerator(device):
        return wanted
    torch.empty(1, device=device)  # a device that is missing gets its own error
    try:
        torch.empty(1, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError) as error:
        if wanted is not None:
            raise TypeError(f"The device {device} has no float64. Pass dtype=torch.float32.") from error
        return torch.float32
    return wanted


def cast(env: Any, dtype: torch.dtype | None) -> None:
    if dtype is env.__dict__.get("_float_dtype"):
        return
    env.__dict__["_float_dtype"] = dtype
    for name in ("full_observation_spec", "full_reward_spec", "full_action_spec", "full_state_spec"):
        setattr(env, name, place(getattr(env, name), dtype=dtype))


def _items(spec: Any) -> Any:
    return spec.items() if isinstance(spec, Mapping) else ()


def _digestible(spec: Any, narrow: bool) -> Any:
    """A dm_env spec that upstream can convert, with no float64 if ``narrow``."""
    from dm_env import specs

    if isinstance(spec, specs.StringArray):
        return specs.Array((), bool)  # replaced afterwards
    if isinstance(spec, specs.DiscreteArray) or not isinstance(spec, specs.Array):
        return spec
    dtype = np.float32 if narrow and spec.dtype == np.float64 else spec.dtype
    if not isinstance(spec, specs.BoundedArray):
        return specs.Array(spec.shape, dtype)
    low, high = (np.broadcast_to(bound, spec.shape) for bound in (spec.minimum, spec.maximum))
    return specs.BoundedArray(spec.shape, dtype, low, high)


def _one_reward_spec(spec: Any) -> Any:
    """The rewards of several players, or of several goals, become one vector."""
    from dm_env import specs

    if not structures.is_nest(spec):
        return spec
    parts = structures.leaves(spec)
    return specs.Array([sum(int(np.prod(part.shape)) for part in parts)], np.result_type(*(p.dtype for p in parts)))


def _one_reward(spec: Any, reward: Any) -> np.ndarray:
    in_spec_order = structures.native_value(spec, structures.follow_spec(spec, reward))
    return np.concatenate([np.ravel(part) for part in structures.leaves(in_spec_order)])
