"""``step_and_maybe_reset`` of a batch as ``GymEnv`` returns it, under no transform but the one that torchrl adds.

It stays in NumPy, since all that it does runs on one thread while the others wait.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import from_numpy
from torchrl.envs import TransformedEnv, utils
from torchrl.envs.libs import gym as stock
from torchrl.envs.transforms import VecGymEnvTransform

from torchrl_devicefix.envs.gym.batch import endings  # noqa: F401 - a part of the fix
from torchrl_devicefix.envs.gym.batch.making import FIX
from torchrl_devicefix.envs.gym.batch.restarts import is_numeric
from torchrl_devicefix.envs.gym.batch.step import Plan, plan_for, stepped
from torchrl_devicefix.envs.stepping import transitions
from torchrl_devicefix.envs.stepping.stepper import HOST, NUMPY_DTYPES
from torchrl_devicefix.envs.stepping.transitions import assembled
from torchrl_devicefix.simulation.libraries import SET_UP
from torchrl_devicefix.simulation.watch import stepping
from torchrl_devicefix.swap import StandIn, Upstream, fix
from torchrl_devicefix.workers.gym_layers import is_threaded

_BASE = StandIn(FIX, stock.GymEnv, "_step", "_reset", "_complete_done")
_TRANSFORM = StandIn(
    FIX, VecGymEnvTransform, "inv", "_inv_call", "_step", "_reset", "_reset_env_preprocess", "_post_step_mdp_hooks"
)
_LOOP = StandIn(
    FIX,
    TransformedEnv,
    *("step", "_step", "_step_proc_data", "_complete_done", "_step_mdp", "_post_step_mdp_hooks"),
    *("_step_and_maybe_reset", "maybe_reset", "any_done", "reset", "_reset", "_reset_proc_data", "_reset_check_done"),
    wraps=("step_and_maybe_reset",),
    also=(transitions.step_mdp_gate(FIX), StandIn(FIX, utils, "_update_during_reset")),
    unless=transitions.has_loop_options,
)


class _Loop(TransformedEnv):
    @fix(FIX)
    def step_and_maybe_reset(self, upstream: Upstream, tensordict: Any) -> tuple[TensorDictBase, TensorDictBase]:
        transform, base = self._modules.get("_transform"), self._modules.get("base_env")
        if type(transform) is not VecGymEnvTransform or (plan := _plan(self, transform, base, tensordict)) is None:
            return upstream(tensordict)
        arguments = base, plan, tensordict._tensordict["action"].numpy(force=True)
        arrays = stepping(base, stepped, *arguments) if SET_UP in vars(base) else stepped(*arguments)
        device, shape, done = tensordict._device, tensordict._batch_size, arrays["done"]
        outputs, saved = dict(zip(arrays, map(from_numpy, arrays.values()), strict=True)), None
        if ended := np.count_nonzero(done):
            saved = {key: outputs[key] for key in plan.final}
            outputs |= {key: _cleared(arrays[key], done) for key in plan.final}
        transform._memo.update(done=from_numpy(done.copy()), saved_next=saved and assembled(saved, device, shape))
        tensordict._tensordict["next"] = assembled(outputs, device, shape)
        root = transitions.next_root(self._cache["_step_mdp"], tensordict)
        if saved is None:
            return tensordict, root
        if ended == len(done) or not is_numeric(root):
            return tensordict, self.maybe_reset(root)
        return tensordict, _restarted(root, saved, done)


def _plan(env: Any, transform: Any, base: Any, tensordict: Any) -> Plan | None:
    """``None`` unless the step is a usual one, on the host."""
    own = base.__dict__
    if type(base) is not stock.GymEnv or not is_threaded(own.get("_env")) or not _LOOP.holds(env):
        return None
    if (
        not transitions.is_plain(tensordict, own["_batch_size"])
        or tensordict.is_locked
        or "_step_mdp" not in env._cache
    ):
        return None
    action, device = tensordict._tensordict.get("action"), own["_device"]
    if device not in HOST or tensordict._device != device or type(action) is not torch.Tensor or not action.is_cpu:
        return None
    if transform.native_autoreset or transform.final_name != "final" or vars(transform).get("_done_keys") != ["done"]:
        return None
    if own["_run_type_checks"] or base._post_step_mdp_hooks is not None or "_reset" in tensordict._tensordict:
        return None
    if action.dtype not in NUMPY_DTYPES or not (_TRANSFORM.holds(transform) and _BASE.holds(base)):
        return None
    return plan_for(base)


def _restarted(root: Any, saved: dict[str, Any], done: np.ndarray) -> TensorDict:
    """What a reset does not give, such as the flags and a policy's entries, is zero for the envs that were reset."""
    entries = {}
    for key, value in root._tensordict.items():
        if type(value) is TensorDict:
            entries[key] = _restarted(value, {}, done)
        elif key in saved:
            entries[key] = saved[key]
        else:
            entries[key] = _cleared(value.numpy(), done)
    return assembled(entries, root._device, root._batch_size)


def _cleared(rows: np.ndarray, done: np.ndarray) -> torch.Tensor:
    (rows := rows.copy())[done[:, 0]] = 0
    return from_numpy(rows)
