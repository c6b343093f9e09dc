"""DeviceCastTransform on any accelerator, and the place of the transforms around it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torchrl.envs
from tensordict import TensorDictBase, is_tensor_collection
from torch import Tensor
from torchrl._utils import _make_ordinal_device
from torchrl.envs.transforms._device import _do_nothing

from torchrl_devicefix.devices.backends import torchrl_finds_a_wait_for_uploads, wait_for_copies
from torchrl_devicefix.devices.location import devices_in
from torchrl_devicefix.envs.transforms.rollback import Transform
from torchrl_devicefix.state.parent_env import data_device, env_of, flatten
from torchrl_devicefix.swap import Fix, Upstream, fix

FIX = Fix(
    "transforms.device_cast",
    "DeviceCastTransform knows only CUDA and MPS, ignores orig_device, and leaves later transforms behind.",
    remedy="It works with any accelerator, honours `orig_device`, and takes later transforms along.",
)


class DeviceCastTransform(torchrl.envs.DeviceCastTransform, Transform):
    """``torchrl.envs.DeviceCastTransform`` that works with any accelerator and honours ``orig_device``."""

    @fix(FIX)
    def __init__(self, upstream: Upstream, *args: Any, **kwargs: Any) -> None:
        upstream(*args, **kwargs)
        self._orig_device_given = self.orig_device is not None  # later it is filled in with a guess

    @fix(FIX)
    def forward(self, upstream: Upstream, *args: Any, **kwargs: Any) -> Any:
        with _finished(self, self.device, *args, *kwargs.values()):
            return upstream(*args, **kwargs)

    @fix(FIX)
    def _call(self, upstream: Upstream, next_tensordict: TensorDictBase) -> TensorDictBase:
        with _finished(self, self.device, next_tensordict):
            return upstream(next_tensordict)

    @fix(FIX)
    def _inv_call(self, upstream: Upstream, tensordict: TensorDictBase) -> TensorDictBase:
        device = _origin(self)
        if self.parent is None or self.parent.device == device:
            with _finished(self, device, tensordict):
                return upstream(tensordict)
        # Upstream reads `orig_device` only in a transform that has no parent.
        orphan: Any = object.__new__(type(self))
        vars(orphan).update(vars(self), _parent=None, _container=None)
        return orphan._inv_call(tensordict)

    @fix(FIX)
    def _reset_env_preprocess(self, upstream: Upstream, tensordict: TensorDictBase | None) -> TensorDictBase | None:
        # The reset masks and the state that the env is given go the same way as actions.
        if tensordict is None or not self._map_env_device or self.enable_inv_on_reset:
            return upstream(tensordict)
        device = _origin(self) or (None if self.parent is None else data_device(self.parent))
        return tensordict if device is None else tensordict.to(device)

    @fix(FIX)
    def _step(self, upstream: Upstream, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        result = upstream(tensordict, next_tensordict)
        _bring_input_along(self, tensordict)
        return result

    @fix(FIX)
    def _reset(self, upstream: Upstream, tensordict: TensorDictBase, tensordict_reset: TensorDictBase) -> Any:
        result = upstream(tensordict, tensordict_reset)
        _bring_input_along(self, tensordict)
        return result


class Compose(torchrl.envs.Compose, Transform):
    """``torchrl.envs.Compose`` that keeps the transforms after a DeviceCastTransform on that one's device."""

    @fix(FIX)
    def to(self, upstream: Upstream, *args: Any, **kwargs: Any) -> Any:
        result = upstream(*args, **kwargs)
        _place_after_casts(result)
        return result


class CastingTransformedEnv(torchrl.envs.TransformedEnv):
    @fix(FIX)
    def __init__(self, upstream: Upstream, *args: Any, **kwargs: Any) -> None:
        upstream(*args, **kwargs)
        inner = args[0] if args else kwargs["base_env"]
        if isinstance(inner, torchrl.envs.TransformedEnv) and _casts(inner.transform) and self.base_env.device is None:
            # Unwrapping has sent every transform to the device that the cast leads to.
            self.transform.to(data_device(self.base_env))

    @fix(FIX)
    def _set_env(self, upstream: Upstream, env: Any, device: torch.device | None) -> None:
        # The two differ when an env that casts is unwrapped, and moving its base would undo the cast.
        upstream(env, env.device)

    @fix(FIX)
    def insert_transform(self, upstream: Upstream, *args: Any, **kwargs: Any) -> Any:
        result = upstream(*args, **kwargs)
        if self.device is not None and _casts(self.transform):
            # Upstream sends the new transform to the env's device, even if it stands before the cast.
            self.transform.to(data_device(self.base_env))
        return result

    @fix(FIX)
    def to(self, upstream: Upstream, *args: Any, **kwargs: Any) -> Any:
        device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
        if device is None or dtype is not None or not (casts := _casts(self.transform)):
            return upstream(*args, **kwargs)
        if self.device is None:  # only some keys are cast, so the base env moves and takes the origin with it
            for cast in casts:
                cast._orig_device_given = False
            return upstream(*args, **kwargs)
        # The env's device is the last cast's. What lies before that stays where the user put it.
        device = _make_ordinal_device(device)
        if device != self.device:
            casts[-1].device = device
            _place_after_casts(self.transform)
            self.empty_cache()
        return self


def _casts(transform: Any) -> list[Any]:
    return [leaf for leaf in flatten(transform) if isinstance(leaf, torchrl.envs.DeviceCastTransform)]


def _place_after_casts(transform: Any) -> None:
    device = None
    for leaf in flatten(transform):
        if isinstance(leaf, torchrl.envs.DeviceCastTransform):
            device = leaf.transform_env_device(device)
        elif device is not None:
            leaf.to(device)


def _bring_input_along(cast: Any, tensordict: TensorDictBase) -> None:
    """Move the step's input, in place, for later transforms that read it, as StepCounter and RewardSum do.

    Compose hands all its transforms the same input, which is the env's private copy.
    """
    env = env_of(cast)
    if env is None or not cast._map_env_device or tensordict is None or tensordict.device == cast.device:
        return
    if flatten(env.transform)[-1] is not cast:
        moved = tensordict.to(cast.device)
        tensordict.clear().clear_device_().update(moved)
        tensordict._set_device(cast.device)


def _origin(cast: Any) -> torch.device | None:
    parent = cast.parent
    if parent is None or vars(cast).get("_orig_device_given", parent.device is None):
        return cast.orig_device
    return parent.device


@contextlib.contextmanager
def _finished(cast: Any, destination: torch.device | None, *inputs: Any) -> Iterator[None]:
    """Wait for the non-blocking copies that upstream starts inside. It knows how for CUDA and MPS only."""
    vars(cast).setdefault("_sync_device", _do_nothing)
    if destination is not None and destination.type != "cpu" and not torchrl_finds_a_wait_for_uploads():
        vars(cast).setdefault("_sync_orig_device_val", _do_nothing)  # upstream would look for one for ever
    sources = {value.device for value in inputs if isinstance(value, Tensor)}
    sources.update(*(devices_in(value) for value in inputs if is_tensor_collection(value)))
    yield
    wait_for_copies(sources, destination)
