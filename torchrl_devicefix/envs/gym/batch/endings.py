"""The end of some episodes in a vector env, which in a large batch comes at nearly every step."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.envs.transforms import VecGymEnvTransform

from torchrl_devicefix.envs.gym.batch.making import FIX
from torchrl_devicefix.envs.stepping.flags import is_any_set
from torchrl_devicefix.envs.stepping.stepper import NUMPY_DTYPES
from torchrl_devicefix.envs.stepping.transitions import assembled
from torchrl_devicefix.swap import StandIn, Upstream, fix
from torchrl_devicefix.workers.gym_layers import is_threaded

_TRANSFORM = StandIn(FIX, VecGymEnvTransform, wraps=("_step",))


class _FinalObservations(VecGymEnvTransform):
    @fix(FIX)
    def _step(self, upstream: Upstream, tensordict: TensorDictBase, outputs: Any) -> TensorDictBase:
        base = _batch_under(self)
        entries = outputs._tensordict if base is not None and type(outputs) is TensorDict else {}
        final: Any = entries.get(self.final_name)
        flag = entries.get("done")
        if type(final) is not TensorDict or type(flag) is not torch.Tensor or self.native_autoreset:
            return upstream(tensordict, outputs)
        if not _TRANSFORM.holds(self) or self.__dict__.get("_done_keys") != ["done"]:  # as from its second step on
            return upstream(tensordict, outputs)
        # A step of the physics pushes torch's kernels out of the processor's caches, and NumPy's are far smaller.
        done, saved = flag.numpy().copy() if flag.is_cpu else flag.clone(), None
        if np.count_nonzero(done) if flag.is_cpu else is_any_set(base, outputs, ("done",)):
            if not _are_alike(final._tensordict, entries):
                return upstream(tensordict, outputs)
            saved = assembled({key: entries[key] for key in final._tensordict}, outputs._device, outputs._batch_size)
            entries.update({key: _with_rows(entries[key], rows, done) for key, rows in final._tensordict.items()})
        del entries[self.final_name]
        self._memo.update(done=torch.from_numpy(done) if flag.is_cpu else done, saved_next=saved)
        return outputs


def _batch_under(transform: Any) -> Any:
    """The ``GymEnv`` of a batch on threads, if the transform is in the env around one."""
    holder = transform
    while (reference := holder.__dict__.get("_container")) is not None and (holder := reference()) is not None:
        if (base := holder._modules.get("base_env")) is not None:
            return base if is_threaded(base.__dict__.get("_env")) else None
    return None


def _are_alike(new: dict[str, Any], entries: dict[str, Any]) -> bool:
    for key, value in new.items():
        old = entries.get(key)
        if type(old) is not torch.Tensor or type(value) is not torch.Tensor:
            return False
        if old.requires_grad or old.dtype not in NUMPY_DTYPES:
            return False
        if old.dtype is not value.dtype or old.shape != value.shape or old.device != value.device:
            return False
    return True


def _with_rows(old: torch.Tensor, new: torch.Tensor, done: Any) -> torch.Tensor:
    mask = done.reshape(-1, *(1,) * (old.ndim - 1))
    if type(done) is not np.ndarray:
        return torch.where(mask, new, old)
    rows = old.numpy().copy()
    np.copyto(rows, new.numpy(), where=mask)
    return torch.from_numpy(rows)
