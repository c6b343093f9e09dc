"""The end of some episodes in a vector env, which in a large batch comes at nearly every step."""

from __future__ import annotations

from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.envs import TransformedEnv, utils
from torchrl.envs.libs import gym as stock
from torchrl.envs.transforms import VecGymEnvTransform

from torchrl_devicefix.envs.gym.batch.making import FIX
from torchrl_devicefix.envs.stepping.flags import is_any_set
from torchrl_devicefix.envs.stepping.stepper import FLAGS
from torchrl_devicefix.envs.stepping.transitions import assembled, is_plain
from torchrl_devicefix.swap import StandIn, Upstream, fix
from torchrl_devicefix.workers.gym_layers import is_threaded

_TRANSFORM = StandIn(FIX, VecGymEnvTransform, "_reset", "_reset_env_preprocess", wraps=("_step",))
_BASE_RESET = StandIn(FIX, stock.GymEnv, "_reset")
_RESET = StandIn(
    FIX,
    TransformedEnv,
    *("any_done", "reset", "_reset", "_reset_proc_data", "_reset_check_done"),
    wraps=("maybe_reset",),
)


class _FinalObservations(VecGymEnvTransform):
    @fix(FIX)
    def _step(self, upstream: Upstream, tensordict: TensorDictBase, outputs: Any) -> TensorDictBase:
        base = _batch_under(self)
        entries = outputs._tensordict if base is not None and type(outputs) is TensorDict else {}
        final = entries.get(self.final_name)
        if type(final) is not TensorDict or self.native_autoreset or not _TRANSFORM.holds(self):
            return upstream(tensordict, outputs)
        if len(self.done_keys) != len(FLAGS) or not all(key in entries for key in FLAGS):
            return upstream(tensordict, outputs)
        flags, saved = [entries[key] for key in FLAGS], None
        done = flags[0] | flags[1] | flags[2]
        if is_any_set(base, flags):
            if not _are_alike(final._tensordict, entries):
                return upstream(tensordict, outputs)
            saved = assembled({key: entries[key] for key in final._tensordict}, outputs._device, outputs._batch_size)
            _take_rows(entries, final._tensordict, done)
        del entries[self.final_name]
        self._memo.update(done=done, saved_next=saved)
        return outputs


class _PartialReset(TransformedEnv):
    @fix(FIX)
    def maybe_reset(self, upstream: Upstream, tensordict: Any) -> TensorDictBase:
        """For the env as ``GymEnv`` returns it. Other transforms have a part in a reset."""
        transform = self.__dict__.get("_transform") or self._modules.get("_transform")
        if type(transform) is not VecGymEnvTransform or (base := _batch_under(transform)) is None:
            return upstream(tensordict)
        done, saved = transform._memo.get("done"), transform._memo.get("saved_next")
        if saved is None or not is_plain(tensordict, self.batch_size) or tensordict.is_locked or not done.is_cpu:
            return upstream(tensordict)
        entries = tensordict._tensordict
        restarted = {**saved._tensordict, **dict.fromkeys(FLAGS, torch.zeros_like(done))}
        is_usual = "_reset" not in entries and _are_alike(restarted, entries) and torch.equal(entries["done"], done)
        if not (is_usual and _RESET.holds(self) and _TRANSFORM.holds(transform) and _BASE_RESET.holds(base)):
            return upstream(tensordict)
        if done.all() or transform.native_autoreset:
            return upstream(tensordict)
        _take_rows(entries, restarted, done)
        if others := {key: value for key, value in entries.items() if key not in restarted}:  # such as a policy's
            device, shape = tensordict._device, tensordict._batch_size
            rest = assembled({**others, "_reset": done}, device, shape)
            entries.update(utils._update_during_reset(assembled({}, device, shape), rest, ["_reset"])._tensordict)
        return tensordict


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
        if old.dtype is not value.dtype or old.shape != value.shape or old.device != value.device:
            return False
    return True


def _take_rows(entries: dict[str, Any], new: dict[str, Any], done: torch.Tensor) -> None:
    masks = {1: done.squeeze(1), 2: done}
    for key, value in new.items():
        entries[key] = torch.where(masks[value.ndim], value, entries[key])
