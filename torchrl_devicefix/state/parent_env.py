"""What a transform can learn from the env that holds it, and what it has to tell that env."""

from __future__ import annotations

from typing import Any

import torch
from tensordict.utils import NestedKey
from torchrl.data import TensorSpec
from torchrl.envs import Compose, EnvBase

from torchrl_devicefix.devices.location import spec_devices
from torchrl_devicefix.swap.steering import calling_instances


def env_of(transform: Any) -> Any:
    """The env that holds the transform, or ``None``. Upstream's ``container`` raises inside a loose Compose."""
    holder = transform
    while holder is not None and not isinstance(holder, EnvBase):
        reference = vars(holder).get("_container")
        holder = reference and reference()
    return holder


def input_spec(transform: Any, key: NestedKey) -> TensorSpec | None:
    """The spec of an observation as it reaches the transform, if that can be known."""
    if env_of(transform) is None:
        return None
    try:
        return transform.parent.full_observation_spec.get(key, None)
    except (RuntimeError, IndexError):  # an earlier ObservationNorm has no statistics yet, or Composes are nested
        return None


def statistics_dtype(transform: Any, saved: torch.Tensor) -> torch.dtype:
    """The dtype in which a transform that has no statistics yet takes ``saved``: that of its observations."""
    spec = input_spec(transform, transform.in_keys[0]) if transform.in_keys else None
    return spec.dtype if spec is not None and spec.dtype is not None and spec.dtype.is_floating_point else saved.dtype


def input_device(transform: Any) -> torch.device | None:
    """The device of the data that reaches the transform, if its env has one."""
    if (env := env_of(transform)) is None:
        return None
    device = env.base_env.device
    for other in flatten(env.transform):
        if other is transform:
            break
        device = other.transform_env_device(device)
    return device


def data_device(env: Any) -> torch.device | None:
    """The one device that an env's specs name, if they agree."""
    devices = spec_devices(env)
    return devices.pop() if len(devices) == 1 else None


def flatten(transform: Any) -> list[Any]:
    """The transforms that run, in order, without the Compose around them."""
    if isinstance(transform, Compose):
        return [leaf for child in transform.transforms for leaf in flatten(child)]
    return [transform]


def forget_derived(transform: Any, *, specs: bool = True) -> None:
    """Drop what the env computed from the transform's former state: the parents of its transforms, and its specs."""
    if (env := env_of(transform)) is not None:
        (env if specs else env.transform).empty_cache()


def building_parent() -> bool:
    """Whether a transform is being cloned for the ``parent`` of a later one.

    Such a clone has to share the episode's state, because FrameSkipTransform and NoopResetEnv step their parent.
    """
    return any(True for _ in calling_instances(Compose, "_rebuild_up_to"))
