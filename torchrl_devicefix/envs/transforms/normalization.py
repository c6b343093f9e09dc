"""ObservationNorm and ActionScaling, whose ``loc`` and ``scale`` may come later, and RNDTransform's statistics."""

from __future__ import annotations

from typing import Any

import torch
import torchrl.envs.transforms
from torch import Tensor
from torch.nn.parameter import is_lazy
from torchrl.envs.transforms.rnd import RunningMeanStd

from torchrl_devicefix.devices.backends import CPU
from torchrl_devicefix.devices.location import weights_device
from torchrl_devicefix.envs.transforms import lazy_buffers
from torchrl_devicefix.envs.transforms.lazy_buffers import holds_nothing, lazy_like
from torchrl_devicefix.envs.transforms.rollback import Transform
from torchrl_devicefix.state.parent_env import forget_derived, input_device, statistics_dtype
from torchrl_devicefix.swap import Fix, Upstream, fix, shared

LOC_AND_SCALE = Fix(
    "transforms.loc_and_scale",
    "ObservationNorm and ActionScaling cannot be saved, loaded or deep-copied until they are initialised.",
    remedy="They save, load and copy at any time.",
)
RND = Fix(
    "transforms.rnd",
    "RNDTransform loads its statistics onto the checkpoint's device, and refuses state from before its first step.",
    remedy="They load onto its own device, at any time.",
)


def _load_loc_and_scale(transform: Any, upstream: Upstream, state: dict[str, Any], prefix: str, *args: Any) -> None:
    state, changed = dict(state), False
    for name in ("loc", "scale"):
        own, saved = transform._buffers.get(name), state.get(prefix + name)
        if own is None or not isinstance(saved, Tensor):
            continue
        if holds_nothing(saved):
            if vars(transform).get("_explicit"):  # this ActionScaling could not derive them again
                state[prefix + name] = own
                continue
            changed |= not is_lazy(own)
            state[prefix + name] = transform._buffers[name] = own if is_lazy(own) else lazy_like(own)
        elif is_lazy(own):
            changed = True
            dtype = statistics_dtype(transform, saved)
            state[prefix + name] = transform._buffers[name] = saved.detach().to(own.device, dtype, copy=True)
        else:
            changed |= own.is_meta or saved.is_meta or not torch.equal(own, saved.to(own))
    upstream(state, prefix, *args)
    if changed:
        forget_derived(transform)  # the bounds of the specs come from loc and scale


_with_late_statistics = shared(
    **lazy_buffers.moves_and_copies(LOC_AND_SCALE),
    _save_to_state_dict=fix(LOC_AND_SCALE)(lazy_buffers.save),
    _load_from_state_dict=fix(LOC_AND_SCALE)(_load_loc_and_scale),
)


@_with_late_statistics
class ObservationNorm(torchrl.envs.ObservationNorm, Transform):
    """``torchrl.envs.ObservationNorm`` that saves, loads and copies before ``init_stats`` too."""


@_with_late_statistics
class ActionScaling(torchrl.envs.transforms.ActionScaling, Transform):
    """``torchrl.envs.transforms.ActionScaling`` that saves, loads and copies before it has read the action spec."""


class RNDTransform(torchrl.envs.transforms.RNDTransform, Transform):
    """``torchrl.envs.transforms.RNDTransform`` that loads its statistics onto its own device, at any time."""

    @fix(RND)
    def _load_from_state_dict(self, upstream: Upstream, state: dict[str, Any], prefix: str, *args: Any) -> None:
        saved_networks = any(key.startswith(f"{prefix}predictor_network.") for key in state)
        for name in ("_obs_rms", "_reward_rms"):
            own = getattr(self, name)
            if own is not None and saved_networks and f"{prefix}{name}.mean" not in state:
                # Saved before the first step. The objects stay, because an RNDLoss may hold them.
                state.update(RunningMeanStd(own.mean.shape).state_dict(prefix=f"{prefix}{name}."))
        unborn = [name for name in ("_obs_rms", "_reward_rms") if getattr(self, name) is None]
        upstream(state, prefix, *args)
        for statistics in filter(None, (getattr(self, name) for name in unborn)):
            statistics.to(weights_device(self.predictor_network, or_first=True) or input_device(self) or CPU)
