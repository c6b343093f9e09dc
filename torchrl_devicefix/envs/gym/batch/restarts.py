"""``maybe_reset`` of a batch under a script's transforms, which in a large batch runs at nearly every step.

The envs whose episodes have ended are reset already. What is left is the transforms' own ``_reset``, and a merge.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import from_numpy
from torchrl.envs import Compose, Transform, TransformedEnv, utils
from torchrl.envs.libs import gym as stock
from torchrl.envs.transforms import VecGymEnvTransform

from torchrl_devicefix.envs.gym.batch.making import FIX
from torchrl_devicefix.envs.stepping.stepper import FLAGS, HOST, NUMPY_DTYPES
from torchrl_devicefix.envs.stepping.transitions import assembled, is_open, is_plain
from torchrl_devicefix.simulation.libraries import SET_UP
from torchrl_devicefix.simulation.watch import resetting
from torchrl_devicefix.swap import StandIn, Upstream, fix
from torchrl_devicefix.workers.gym_layers import is_threaded

_Write = tuple[dict[str, Any], str, torch.Tensor]

_ENV = StandIn(
    FIX,
    TransformedEnv,
    *("reset", "_reset", "_reset_proc_data", "_reset_check_done", "_assert_tensordict_shape"),
    wraps=("maybe_reset",),
    also=(StandIn(FIX, utils, "_update_during_reset"),),
)
_BASE = StandIn(FIX, stock.GymEnv, "_reset", "_complete_done")
_CHAIN = StandIn(FIX, Compose, "_reset", "_reset_env_preprocess")
_FIRST = StandIn(FIX, VecGymEnvTransform, "_reset")
_EACH = StandIn(
    FIX,
    Transform,
    "_reset_env_preprocess",
    unless=lambda transform: "a transform inverts the input of a reset" if transform.enable_inv_on_reset else None,
)


class _Restarts(TransformedEnv):
    @fix(FIX)
    def maybe_reset(self, upstream: Upstream, tensordict: Any) -> TensorDictBase:
        base = self._modules.get("base_env")
        if type(base) is not stock.GymEnv or not (transforms := _usual_transforms(self, base, tensordict)):
            return upstream(tensordict)
        if not self.any_done(tensordict):
            return tensordict
        first, *others = transforms
        mask, saved = tensordict._tensordict.get("_reset"), first._memo.get("saved_next")
        if not _is_partial(mask, first._memo.get("done")) or not _is_flat(saved, tensordict):
            return self.reset(tensordict, select_reset_only=True)
        arguments = base, others, mask, saved
        fresh = resetting(base, _transformed, *arguments) if SET_UP in vars(base) else _transformed(*arguments)
        if not _merge(tensordict, fresh):
            return self._reset_proc_data(tensordict, fresh)
        return tensordict


def is_numeric(value: Any) -> bool:
    """Whether NumPy can stand in for torch on all of it."""
    if type(value) is TensorDict:
        return not value._has_names() and all(map(is_numeric, value._tensordict.values()))
    is_array = type(value) is torch.Tensor and value.dtype in NUMPY_DTYPES and value.is_cpu
    return is_array and not value.requires_grad and value.is_contiguous()


def _usual_transforms(env: Any, base: Any, tensordict: Any) -> list[Any]:
    """Empty unless the reset is a usual one, on the host."""
    own, chain = base.__dict__, env._modules.get("_transform")
    if not (is_threaded(own.get("_env")) and isinstance(chain, Compose) and is_plain(tensordict, own["_batch_size"])):
        return []
    if own["_device"] not in HOST or tensordict._device != own["_device"]:
        return []
    transforms = list(chain._modules["transforms"]._modules.values())
    if not transforms or type(first := transforms[0]) is not VecGymEnvTransform:
        return []
    if first.native_autoreset or first.final_name != "final" or vars(first).get("_done_keys") != ["done"]:
        return []
    if not (_ENV.holds(env) and _BASE.holds(base) and _CHAIN.holds(chain) and _FIRST.holds(first)):
        return []
    has_usual_flags = _are_flags(base.full_done_spec) and env.full_done_spec._specs.keys() == set(FLAGS)
    return transforms if has_usual_flags and env.reset_keys == ["_reset"] and all(map(_EACH.holds, transforms)) else []


def _are_flags(spec: Any) -> bool:
    shape, flags = (*spec.shape, 1), spec._specs
    return flags.keys() == set(FLAGS) and all(own.dtype is torch.bool and own.shape == shape for own in flags.values())


def _is_partial(mask: Any, done: Any) -> bool:
    """Whether it chooses the envs whose episodes have ended, and those are not all."""
    if not (is_numeric(mask) and is_numeric(done) and mask.dtype is torch.bool and mask.shape == (len(mask), 1)):
        return False
    rows = mask.numpy()
    return rows.tobytes() == done.numpy().tobytes() and 0 < int(np.count_nonzero(rows)) < len(rows)


def _is_flat(saved: Any, like: TensorDict) -> bool:
    is_alike = is_plain(saved, like._batch_size) and saved._device == like._device
    return is_alike and all(type(value) is torch.Tensor for value in saved._tensordict.values())


def _transformed(base: Any, transforms: list[Any], mask: torch.Tensor, saved: TensorDict) -> Any:
    device, shape = saved._device, saved._batch_size
    flags = {key: from_numpy(np.zeros(mask.shape, bool)) for key in base.full_done_spec._specs}
    inputs = assembled({"_reset": mask, "done": from_numpy(np.zeros(mask.shape, bool))}, device, shape)
    fresh = assembled(flags | saved._tensordict, device, shape)
    for transform in transforms:
        fresh = transform._reset(inputs, fresh)
    return fresh


def _merge(tensordict: Any, fresh: Any) -> bool:
    """Give the chosen envs their rows of ``fresh``. Returns false, with nothing changed, if torch has to do it."""
    if type(fresh) is not TensorDict or "_reset" in fresh._tensordict:
        return False
    if not (is_numeric(tensordict) and is_numeric(fresh)):
        return False
    if any(key not in fresh._tensordict or np.count_nonzero(fresh._tensordict[key].numpy()) for key in FLAGS):
        return False
    chosen, writes = tensordict._tensordict["_reset"].numpy().nonzero()[0], list[_Write]()
    if not (0 < len(chosen) < len(tensordict) and _list_writes(tensordict, fresh, chosen, writes)):
        return False
    for entries, key, value in writes:
        entries[key] = value
    del tensordict._tensordict["_reset"]
    return True


def _list_writes(old: Any, new: Any, chosen: np.ndarray, writes: list[_Write]) -> bool:
    """What ``new`` lacks, such as a policy's entries, is zero for the chosen envs."""
    entries, theirs = old._tensordict, {} if new is None else new._tensordict
    if not is_open(old) or not theirs.keys() <= entries.keys() or (new is not None and new.shape != old.shape):
        return False
    for key, value in entries.items():
        if (other := theirs.get(key)) is not None and type(other) is not type(value):
            return False
        if type(value) is TensorDict:
            if not _list_writes(value, other, chosen, writes):
                return False
        elif other is None or (other.dtype is value.dtype and other.shape == value.shape):
            rows = value.numpy().copy()
            rows[chosen] = 0 if other is None else other.numpy()[chosen]
            writes.append((entries, key, from_numpy(rows)))
        else:
            return False
    return True
