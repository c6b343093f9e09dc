"""What each kind of transform has learned, as host copies that can cross a pipe, and how to put it into another."""

from __future__ import annotations

import math
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from tensordict import TensorDict
from tensordict.utils import NestedKey, unravel_key
from torch import Tensor
from torch.nn.parameter import is_lazy
from torchrl.envs import transforms
from torchrl.envs.transforms.rnd import RunningMeanStd

from torchrl_devicefix.devices.backends import CPU
from torchrl_devicefix.devices.location import weights_device
from torchrl_devicefix.evaluation.statistics import pooling
from torchrl_devicefix.state import running_stats
from torchrl_devicefix.state.parent_env import env_of, forget_derived, input_device, input_spec, statistics_dtype
from torchrl_devicefix.state.running_stats import in_shared_memory, leaves, overwrite, suffixed
from torchrl_devicefix.workers.nesting import layers

_EXTRA = "_extra_state"
# On a normaliser that was not frozen until an Evaluator got it.
FROZEN_BY_EVALUATOR = "_is_frozen_by_an_evaluator"
# Their buffers hold frames of the current episode, settings, or values derived from the env's specs.
_NOTHING_LEARNED = (
    transforms.CatFrames,
    transforms.TimeMaxPool,
    transforms.ActionDiscretizer,
    transforms.ClipTransform,
    transforms.LastAction,
    transforms.LineariseRewards,
    transforms.Reward2GoTransform,
    transforms.RewardClipping,
    transforms.RewardScaling,
)


@dataclass
class Learned:
    """One transform's learned state.

    Attributes:
        kind: The name of its class, or of the torchrl class that it extends.
        keys: The keys that it reads.
        out_keys: The keys that it writes.
        values: Host copies. Empty if it has learned nothing yet.
        reward_keys: Those of ``keys`` that are rewards.
    """

    kind: str
    keys: tuple[NestedKey, ...]
    out_keys: tuple[NestedKey, ...]
    values: dict[Any, Any]
    reward_keys: tuple[NestedKey, ...]

    def __str__(self) -> str:
        return f"{self.kind}(keys={list(self.keys)})"

    @property
    def needed_keys(self) -> set[NestedKey] | None:
        """The keys whose statistics a policy depends on. ``None`` if it depends on no part of the transform."""
        needed = set(self.keys) - set(self.reward_keys)
        return None if self.kind == "RNDTransform" or (self.keys and not needed) else needed

    @property
    def is_blank(self) -> bool:
        """Whether it has no statistics to speak of."""
        return not self.values

    @property
    def follows_training(self) -> bool:
        """Whether an evaluation in a trainer replaces what it has."""
        return self.is_blank

    def covers(self, other: Learned) -> bool:
        """Whether this one has what ``other`` needs."""
        return self.kind == other.kind and set(self.needed_keys or ()) <= set(other.keys) <= set(self.keys)

    def fitted_to(self, target: Any) -> Any:
        """What to ``write`` into the transform that ``target`` describes.

        Raises:
            ValueError: The values do not fit it.
        """
        return self

    def pooled_with(self, others: Sequence[Any]) -> Learned:
        """What it would have learned from the data of the others as well. Weights cannot be pooled, and stay."""
        return self

    def same_values(self, other: Learned) -> bool:
        return _same(self.values, other.values)

    def write(self, transform: Any) -> None:
        raise NotImplementedError


@dataclass
class LocAndScale(Learned):
    """ObservationNorm and ActionScaling. The shapes may change: 0 and 1 are common placeholders."""

    batch: tuple[int, ...] = ()
    per_env: bool = False
    data_shape: tuple[int, ...] = ()

    def fitted_to(self, target: Any) -> Any:
        if self.per_env and self.batch != target.batch:
            raise ValueError(
                f"it has a loc for each env of a batch of {self.batch}, and the target's batch is {target.batch}. "
                "Include the batch dimensions in the reduce_dim of init_stats"
            )
        for name, value in self.values.items():
            for shape in (tuple(target.values.get(name, value).shape), target.data_shape):
                try:
                    torch.broadcast_shapes(value.shape, shape)
                except RuntimeError:
                    message = f"{name} has the shape {tuple(value.shape)} in the source, {shape} in the target"
                    raise ValueError(message) from None
        return self

    def pooled_with(self, others: Sequence[Any]) -> Learned:
        if self.kind != "ObservationNorm":
            return self
        return replace(self, values=pooling.loc_and_scale([part.values for part in (self, *others)]))

    def write(self, transform: Any) -> None:
        changed = False
        for name, value in self.values.items():
            own = transform._buffers[name]
            dtype = statistics_dtype(transform, value) if is_lazy(own) else own.dtype
            new = value.to(own.device, dtype, copy=True)  # a new tensor, because clones share the old one
            changed = changed or is_lazy(own) or not torch.equal(own, new)
            transform._buffers[name] = new
        forget_derived(transform, specs=changed)


@dataclass
class Running(Learned):
    """VecNorm's sums, by the key that they describe and then by name."""

    shared: bool = False
    has_seen_no_step: bool = True
    is_frozen: bool = False

    @property
    def is_blank(self) -> bool:
        return self.has_seen_no_step

    @property
    def follows_training(self) -> bool:
        return not (self.is_frozen and self.values)

    def pooled_with(self, others: Sequence[Any]) -> Learned:
        parts = [self, *others]
        holders = {key: [part for part in parts if key in part.values] for key in self.keys}
        # Envs that share their statistics have all seen the same data, though they were read at different times.
        shared = all(part.shared for part in parts)
        values = {key: self._pool(key, own, shared) for key, own in holders.items() if own}
        return replace(self, values=values, shared=any(part.shared for part in parts))

    def _pool(self, key: NestedKey, parts: list[Any], same_data: bool) -> dict[str, Tensor]:
        return pooling.sums([part.values[key] for part in parts], same_data)

    def fitted_to(self, target: Any) -> Any:
        values = {key: self._fit(key, target) for key in target.keys if key in self.values}
        # Writing in place keeps the target's workers together. But if both sides share, it may be the same memory.
        return type(self)(**{**vars(target), "values": values, "shared": target.shared and not self.shared})

    def write(self, transform: Any) -> None:
        own = {} if transform._td is None else dict(transform._td.items(True, True))
        new = {suffixed(key, name): value for key, sums in self.values.items() for name, value in sums.items()}
        if self.shared and new.keys() <= own.keys():
            for key, tensor in own.items():
                overwrite(tensor, new.get(key, 0))
            return
        device = input_device(transform) or next((tensor.device for tensor in own.values()), CPU)
        transform._td = TensorDict({key: v.to(device, own.get(key, v).dtype, copy=True) for key, v in new.items()})
        forget_derived(transform, specs=False)

    def _fit(self, key: NestedKey, target: Any) -> dict[str, Tensor]:
        shapes = [tuple(side.values[key]["_sum"].shape) for side in (self, target) if key in side.values]
        if shapes[0] != shapes[-1]:
            raise ValueError(f"{key!r} has the shape {shapes[0]} in the source, {shapes[1]} in the target")
        return self.values[key]


@dataclass
class RunningV2(Running):
    """VecNormV2's moving averages."""

    decay: float = 1.0
    batch_dims: dict[NestedKey, int] = field(default_factory=dict)

    def _pool(self, key: NestedKey, parts: list[Any], same_data: bool) -> dict[str, Tensor]:
        averages = [
            pooling.Averages(moments["_loc"], moments["_var"], moments["_count"], part.decay, part.batch_dims[key])
            for part in parts
            for moments in [part.values[key]]
        ]
        return pooling.averages(averages, self.decay, same_data)

    def write(self, transform: Any) -> None:
        device = transform.initialized.device
        for name in ("_loc", "_var", "_count"):
            own = getattr(transform, name)
            new = {key: moments[name] for key, moments in self.values.items()}
            if self.shared:
                for key, value in new.items():
                    overwrite(own[key], value)
            elif own is None:
                setattr(transform, name, TensorDict({key: v.to(device, copy=True) for key, v in new.items()}))
            else:
                copies = {key: value.to(device, own[key].dtype, copy=True) for key, value in new.items()}
                setattr(transform, name, TensorDict(copies, own.batch_size))
        transform.initialized = torch.ones((), dtype=torch.bool, device=device)

    def _fit(self, key: NestedKey, target: Any) -> dict[str, Tensor]:
        loc, var, count = (self.values[key][name] for name in ("_loc", "_var", "_count"))
        if key in target.values:
            shape, batch_dims = target.values[key]["_loc"].shape, target.batch_dims[key]
            loc, var = (running_stats.rebatch(moment, shape, batch_dims) for moment in (loc, var))
        if self.decay != target.decay and (steps := int(count.max())):
            # The averages start at zero, and how much of that is left in them depends on the decay.
            ratio = pooling.weight(target.decay, steps) / pooling.weight(self.decay, steps)
            loc, var = loc * ratio, (var - loc**2) * ratio + (loc * ratio) ** 2
        return {"_loc": loc, "_var": var, "_count": count}


class Everything(Learned):
    """Any other transform: its parameters, persistent buffers and extra state, and those of its submodules."""

    def fitted_to(self, target: Any) -> Any:
        for name, value in self.values.items():
            own = target.values.get(name)
            if isinstance(value, Tensor) and own is not None and own.shape != value.shape:
                raise ValueError(
                    f"{name} has the shape {tuple(value.shape)} in the source, {tuple(own.shape)} in the target"
                )
            if name not in target.values and self.kind != "RNDTransform":
                raise ValueError(f"the target has no {name}")
        return self

    def write(self, transform: Any) -> None:
        if isinstance(transform, transforms.RNDTransform):
            self._make_room_in_rnd(transform)
        for path, value in self.values.items():
            owner, _, name = path.rpartition(".")
            module = transform.get_submodule(owner)
            if value is None:
                continue
            if name == _EXTRA:
                module.set_extra_state(deepcopy(value))
            elif name in module._buffers:
                own = module._buffers[name]
                device = (input_device(transform) or CPU) if own is None else own.device
                dtype = value.dtype if own is None or is_lazy(own) else own.dtype
                module._buffers[name] = value.to(device, dtype, copy=True)
            else:
                if is_lazy(parameter := module._parameters[name]):
                    parameter.materialize(value.shape)
                overwrite(parameter, value)
        forget_derived(transform, specs=False)

    def _make_room_in_rnd(self, transform: Any) -> None:
        for name in ("_obs_rms", "_reward_rms"):
            if (mean := self.values.get(f"{name}.mean")) is not None:  # a new one, because clones share the old
                device = weights_device(transform.predictor_network, or_first=True) or CPU
                setattr(transform, name, RunningMeanStd(mean.shape).to(device))


def read_learned(transform: Any, only_normalisers: bool = False) -> Learned | None:
    """Describe a transform that is not a Compose. ``None`` if it is not one that learns."""
    if isinstance(transform, transforms.VecNormV2):
        return _read_moments(transform) if transform.stateful else None
    if isinstance(transform, transforms.VecNorm):
        return _read_sums(transform)
    if isinstance(transform, transforms.ObservationNorm):
        return _read_loc_and_scale(transform, "ObservationNorm")
    if only_normalisers:
        return None
    if isinstance(transform, transforms.ActionScaling):
        return _read_loc_and_scale(transform, "ActionScaling") if transform._explicit else None
    if isinstance(transform, _NOTHING_LEARNED) or not (values := _read_everything(transform)):
        return None
    kind = "RNDTransform" if isinstance(transform, transforms.RNDTransform) else type(transform).__qualname__
    return Everything(kind, values=values, **_keys_of(transform))


def _keys_of(transform: Any) -> dict[str, Any]:
    keys = tuple(unravel_key(key) for key in (*transform.in_keys, *transform.in_keys_inv))
    env = env_of(transform)
    rewards = [] if env is None else list(layers(env))[-1].reward_keys  # outer specs may need statistics
    return {
        "keys": keys,
        "out_keys": tuple(transform.out_keys),
        "reward_keys": tuple(key for key in keys if key in rewards or "reward" in (key, key[-1])),
    }


def _use_of(norm: Any) -> dict[str, Any]:
    is_frozen = bool(norm.frozen) and not vars(norm).get(FROZEN_BY_EVALUATOR)
    return {"has_seen_no_step": running_stats.has_seen_no_step(norm), "is_frozen": is_frozen}


def _host_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().to(CPU, copy=True).as_subclass(Tensor)


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(_same(value, other[key]) for key, value in one.items())
    return torch.equal(one, other) if isinstance(one, Tensor) and isinstance(other, Tensor) else one is other


def _read_loc_and_scale(transform: Any, kind: str) -> Learned:
    names = [name for name in ("loc", "scale", "standard_normal") if name in transform._buffers]
    values = {name: _host_copy(transform._buffers[name]) for name in names} if transform.initialized else {}
    batch = () if (env := env_of(transform)) is None else tuple(env.base_env.batch_size)
    spec = input_spec(transform, transform.in_keys[0]) if transform.in_keys else None
    shape = () if spec is None or -1 in spec.shape else tuple(spec.shape)
    loc_shape = values["loc"].shape if values else ()
    per_env = math.prod(batch) > 1 and len(loc_shape) == len(shape) and loc_shape[: len(batch)] == batch
    return LocAndScale(kind, values=values, batch=batch, per_env=per_env, data_shape=shape, **_keys_of(transform))


def _read_sums(transform: Any) -> Learned:
    sums = TensorDict() if transform._td is None else transform._td
    values = {
        key: {name: _host_copy(sums[suffixed(key, name)]) for name in ("_sum", "_ssq", "_count")}
        for key in transform.in_keys
        if suffixed(key, "_count") in sums.keys(True)
    }
    return Running(
        "VecNorm", values=values, shared=in_shared_memory(leaves(sums)), **_use_of(transform), **_keys_of(transform)
    )


def _read_moments(transform: Any) -> Learned:
    groups = {name: getattr(transform, name) for name in ("_loc", "_var", "_count")}
    locs = {} if transform._loc is None else dict(transform._loc.items(True, True))
    return RunningV2(
        "VecNormV2",
        values={key: {name: _host_copy(group[key]) for name, group in groups.items()} for key in locs},
        shared=in_shared_memory(leaves(*groups.values())),
        **_use_of(transform),
        decay=transform.decay,
        batch_dims={key: running_stats.batch_dims(transform, loc) for key, loc in locs.items()},
        **_keys_of(transform),
    )


def _read_everything(transform: Any) -> dict[str, Any]:
    """Like ``state_dict``, which raises on a lazy buffer. One that has no value yet reads as ``None``."""
    values = {}
    for path, module in transform.named_modules():
        prefix = f"{path}." if path else ""
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if name not in module._non_persistent_buffers_set and (tensor is not None or name in module._buffers):
                values[prefix + name] = None if tensor is None or is_lazy(tensor) else _host_copy(tensor)
        if type(module).get_extra_state is not torch.nn.Module.get_extra_state:
            values[prefix + _EXTRA] = _host_copies(module.get_extra_state())
    return values


def _host_copies(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _host_copies(value) for key, value in state.items()}
    return _host_copy(state) if isinstance(state, Tensor) else deepcopy(state)
