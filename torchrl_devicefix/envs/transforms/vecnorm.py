"""VecNorm and VecNormV2: their statistics follow the env and are copied on load, unless they are shared on purpose."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torchrl.envs
from tensordict import TensorDict, TensorDictBase
from tensordict.utils import NestedKey
from torch import Tensor

from torchrl_devicefix.devices.backends import CPU
from torchrl_devicefix.devices.location import devices_in
from torchrl_devicefix.envs.transforms.rollback import Transform
from torchrl_devicefix.state import running_stats
from torchrl_devicefix.state.parent_env import env_of, input_device
from torchrl_devicefix.state.running_stats import in_shared_memory, is_lent, leaves, overwrite, suffixed
from torchrl_devicefix.swap import Fix, Upstream, changed_results, fix

FIX = Fix(
    "transforms.vecnorm",
    "The statistics of VecNorm and VecNormV2 stay behind on env.to(), and a load ties them to the source's.",
    remedy="They follow the env and are copied on load. Sharing that you asked for stays.",
)
State = Mapping[str, Tensor]
Convert = Callable[[Tensor], Tensor]
_MOMENTS = ("loc", "var", "count")


class VecNormV2(torchrl.envs.VecNormV2, Transform):
    """``torchrl.envs.VecNormV2`` whose statistics follow ``to()`` and are copied on load."""

    @fix(FIX)
    def _stats_are_shared(self, upstream: Upstream) -> bool:
        return self.stateful and in_shared_memory(leaves(self._loc, self._var, self._count))

    @fix(FIX)
    def _apply(self, upstream: Upstream, fn: Convert, recurse: bool = True) -> Any:
        if self.stateful and self._loc is not None and not self._stats_are_shared():
            # A tensordict that has a device goes on reporting it after its leaves have moved.
            device = fn(leaves(self._loc)[0].new_empty(0)).device
            for name in ("_loc", "_var", "_count"):
                if (group := getattr(self, name)).device not in (None, device):
                    setattr(self, name, group.copy().clear_device_())
        return upstream(fn, recurse=recurse)

    @fix(FIX)
    def _stateful_update(self, upstream: Upstream, data: TensorDictBase) -> None:
        # Upstream moves the leaves to the statistics, and a tensordict that has a device moves them back.
        if data.device is not None and not self.frozen and (home := _home_of_moments(self)) not in (None, data.device):
            data = data.to(home)
        upstream(data)

    @fix(FIX)
    def _stateful_norm(self, upstream: Upstream, data: TensorDictBase) -> TensorDictBase:
        home, devices = _home_of_moments(self), devices_in(data)
        if home is None or len(devices) != 1 or home in devices:
            return upstream(data)
        (device,) = devices
        if device == CPU:  # upstream would download the statistics and not wait for them
            return upstream(data.to(home)).to(CPU)
        return upstream(data.to(device))  # it brings them to the data only if the tensordict names a device

    @fix(FIX)
    def get_extra_state(self, upstream: Upstream) -> Any:
        return _private_unless_shared(upstream())

    @fix(FIX)
    def set_extra_state(self, upstream: Upstream, state: State) -> None:
        if not self.stateful or (not state and (self._loc is None or env_of(self) is None)):
            return upstream(state)
        if not state:
            for tensor in leaves(self._loc, self._var, self._count):
                overwrite(tensor, 0)
        elif is_lent(state):
            # In shared memory they stay put, and so stay shared, when a collector moves the env.
            upstream({key: t.share_memory_() if t.device == CPU else t for key, t in state.items()})
        elif self._loc is None and in_shared_memory(state.values()):
            upstream(state)
        elif self._loc is None:
            upstream(_host_copy(state))
            changed_results(FIX)
            for name in ("_loc", "_var", "_count"):
                setattr(self, name, _copy_to(getattr(self, name), self.initialized.device))
        else:
            _load_moments(self, TensorDict(dict(state)).unflatten_keys(self.SEP))
            changed_results(FIX)
        overwrite(self.initialized, True)


class _VecNormMeta(type(torchrl.envs.VecNorm)):  # type: ignore[misc]
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("new_api"):
            del kwargs["new_api"]
            return VecNormV2(*args, **kwargs)
        return super().__call__(*args, **kwargs)


class VecNorm(torchrl.envs.VecNorm, Transform, metaclass=_VecNormMeta):
    """``torchrl.envs.VecNorm`` whose statistics follow ``to()`` and are copied on load."""

    _td: Any

    @fix(FIX)
    def _apply(self, upstream: Upstream, fn: Convert, *args: Any, **kwargs: Any) -> Any:
        # It has no buffer that would remember the device for statistics loaded later.
        if (device := fn(torch.empty(0, device=_home(self))).device) != _home(self):
            self._stats_device = device
        if self._td is not None and not in_shared_memory(leaves(self._td)):
            self._td = _converted(self._td, fn)
        return upstream(fn, *args, **kwargs)

    @fix(FIX)
    def _update(self, upstream: Upstream, key: NestedKey, value: Tensor, N: int) -> Tensor:
        device = self._td.get(suffixed(key, "_sum")).device
        if device == value.device:
            return upstream(key, value, N)
        return upstream(key, value.to(device), N).to(value.device)  # shared statistics stay on the host

    @fix(FIX)
    def get_extra_state(self, upstream: Upstream) -> Any:
        if self._td is None and env_of(self) is not None:
            return None  # without upstream's warning that this state will not load
        return _private_unless_shared(upstream())

    @fix(FIX)
    def set_extra_state(self, upstream: Upstream, state: State | None) -> None:
        if state is None and (self._td is None or env_of(self) is None):
            upstream(state)
        elif state is not None and is_lent(state):
            if self._td is not None and not in_shared_memory(leaves(self._td)):
                self._td = None  # or upstream would copy into it, and this env would share nothing
            upstream(state)
        elif self._td is not None:
            _load_sums(self, TensorDict(dict(state or {})).unflatten_keys(self.SEP))
        elif state is not None and in_shared_memory(state.values()):
            upstream(state)
        elif state is not None:
            upstream(_host_copy(state))
            self._td = _copy_to(self._td, input_device(self) or _home(self))
            changed_results(FIX)


def _home(norm: Any) -> torch.device:
    return vars(norm).get("_stats_device", CPU)


def _home_of_moments(norm: Any) -> torch.device | None:
    """``None`` if they are on several devices, as the data of a partial DeviceCastTransform is."""
    devices = devices_in(norm._loc)
    return devices.pop() if len(devices) == 1 else None


def _private_unless_shared(state: State | None) -> State | None:
    """A pipe moves what it carries to shared memory. That must not happen to the live statistics."""
    if not state or in_shared_memory(state.values()):
        return state
    return {key: tensor.clone() for key, tensor in state.items()}


def _host_copy(state: State) -> State:
    return {key: tensor.detach().to(CPU, copy=True) for key, tensor in state.items()}


def _copy_to(group: TensorDictBase, device: torch.device) -> TensorDictBase:
    return TensorDict({key: leaf.to(device, copy=True) for key, leaf in group.items(True, True)})


def _converted(sums: TensorDictBase, fn: Convert) -> TensorDictBase:
    """The same tensordict if nothing changes, because VecNorm's clones share it."""
    before = dict(sums.items(True, True))
    after = {key: fn(leaf) for key, leaf in before.items()}
    for key, leaf in before.items():
        name = key if isinstance(key, str) else key[-1]
        if name.endswith("_count") and after[key].dtype != leaf.dtype:  # half precision stops counting at 2048
            after[key] = leaf.to(after[key].device)
    return sums if all(after[key] is leaf for key, leaf in before.items()) else TensorDict(after)


def _load_moments(norm: Any, saved: TensorDictBase) -> None:
    own = TensorDict({name: getattr(norm, f"_{name}") for name in _MOMENTS})
    if set(own.keys(True, True)) != set(saved.keys(True, True)):
        found = sorted({key[1:] for key in saved.keys(True, True)})
        raise RuntimeError(f"Cannot load statistics of {found} into a VecNormV2 of {norm.in_keys}.")
    values = []
    for key, tensor in own.items(True, True):
        try:
            value = running_stats.rebatch(saved[key], tensor.shape, running_stats.batch_dims(norm, tensor))
        except ValueError as misfit:
            raise RuntimeError(f"size mismatch for {key} of VecNormV2: {misfit}.") from None
        values.append((tensor, value))
    for tensor, value in values:  # in place, so that whoever shares them goes on doing so
        overwrite(tensor, value)


def _load_sums(norm: Any, saved: TensorDictBase) -> None:
    """Either side may lack a key: VecNorm starts on rewards at its first step, not at its first reset."""
    own = norm._td
    known = {suffixed(key, suffix) for key in norm.in_keys for suffix in ("_sum", "_ssq", "_count")}
    for key, value in saved.items(True, True):
        if key not in known and key not in own.keys(True, True):
            raise RuntimeError(f"Cannot load the statistic {key!r} into a VecNorm of {norm.in_keys}.")
        if (tensor := own.get(key, None)) is not None and tensor.shape != value.shape:
            raise RuntimeError(
                f"size mismatch for {key!r} of VecNorm: saved {tuple(value.shape)}, but it has {tuple(tensor.shape)}."
            )
    device = leaves(own)[0].device if leaves(own) else input_device(norm) or _home(norm)
    shared = in_shared_memory(leaves(own))
    for key, tensor in list(own.items(True, True)):
        if key in saved.keys(True, True) or shared or own.is_locked:
            overwrite(tensor, saved.get(key, 0))
        else:
            del own[key]
    for key in set(saved.keys(True, True)) - set(own.keys(True, True)):
        with own.unlock_():
            own.set(key, saved[key].detach().to(device, copy=True))
    if not leaves(own):
        norm._td = None
