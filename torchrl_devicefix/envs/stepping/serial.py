"""A SerialEnv writes its envs' outputs straight into its buffer, with no tensordict for each where it can."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch.compiler import is_compiling
from torchrl.envs import SerialEnv

from torchrl_devicefix.devices.packing import upload_packed
from torchrl_devicefix.envs.stepping.flags import note_uploaded_flags
from torchrl_devicefix.envs.stepping.stepper import HOST, NUMPY_DTYPES, DirectStepper, direct_steppers
from torchrl_devicefix.envs.stepping.transitions import FLAGS, assembled, is_plain
from torchrl_devicefix.simulation.watch import stepping
from torchrl_devicefix.swap import Fix, StandIn, Upstream, fix_function

_Rows = dict[str, np.ndarray]


def install(fix: Fix, serves: Callable[[Any], bool]) -> None:
    """Give ``fix`` the fast step of each SerialEnv whose first env, under any transforms, it ``serves``."""
    gate = StandIn(fix, SerialEnv, "select_and_clone", wraps=("_step",), unless=_objection)

    @fix_function(fix, "_step", SerialEnv)
    def _step(env: Any, upstream: Upstream, tensordict: TensorDictBase) -> TensorDictBase:
        workers = None if is_compiling() else env.__dict__.get("_envs")
        if not (workers and serves(workers[0]._modules.get("base_env", workers[0])) and gate.holds(env)):
            return upstream(tensordict)
        outputs = _step_all(env, workers, tensordict)
        return upstream(tensordict) if outputs is None else outputs


def _objection(env: Any) -> str | None:
    if env.is_closed or not env.__dict__.get("_owns_workers", True):
        return "the SerialEnv has not started, or is a view of another"
    if not env._use_buffers or env._non_tensor_keys or type(env.shared_tensordict_parent) is not TensorDict:
        return "the SerialEnv's envs do not share one buffer of tensors"
    buffer = env.shared_tensordict_parent._get_str("next", None)
    entries = buffer._tensordict if type(buffer) is TensorDict and not buffer._has_names() else {}
    if not (entries.keys() == env._selected_step_keys == set(env._env_output_keys)):
        return "the SerialEnv's buffer is nested"
    if not all(map(_is_array, entries.values())):
        return "the SerialEnv's buffer is not of plain arrays on the host"
    if env.device not in HOST:
        specs = {**env.full_observation_spec, **env.full_reward_spec}
        if any(key not in entries or spec.dtype is not entries[key].dtype for key, spec in specs.items()):
            return "the SerialEnv casts its envs' outputs for its device"
    return None


def _step_all(env: Any, workers: list[Any], tensordict: Any) -> TensorDict | None:
    buffer, device = env.shared_tensordict_parent._tensordict["next"], env.device
    if not is_plain(tensordict, buffer._batch_size):
        return None
    entries, action = buffer._tensordict, tensordict._tensordict.get("action")
    rows = {key: tensor.numpy() for key, tensor in entries.items()}
    if type(action) is torch.Tensor and action.dtype in NUMPY_DTYPES and (steppers := _steppers(workers, rows)):
        for flag in FLAGS:
            rows[flag].fill(False)
        actions = action.numpy(force=True)
        for index, (worker, stepper) in enumerate(zip(workers, steppers, strict=True)):
            if (unusual := stepping(worker, stepper.act_into, worker, actions[index, ...], rows, index)) is not None:
                _write(unusual, buffer, rows, index)
    elif device in HOST and all(worker.device == device for worker in workers):
        for index, (worker, inputs) in enumerate(zip(workers, tensordict.copy(), strict=True)):
            _write(worker._step(inputs), buffer, rows, index)
    else:
        return None
    if device in HOST:
        return assembled({key: tensor.clone() for key, tensor in entries.items()}, device, buffer._batch_size)
    tensors = dict(zip(entries, upload_packed(list(entries.values()), device), strict=True))
    note_uploaded_flags(env, [(tensors[flag], bool(rows[flag].any())) for flag in FLAGS])
    return assembled(tensors, device, buffer._batch_size)


def _steppers(workers: list[Any], rows: _Rows) -> list[DirectStepper] | None:
    """The stepper of each env, if all their outputs are laid out as the buffer is."""
    steppers: list[Any] = direct_steppers(workers)
    if None in steppers or len({stepper.kind for stepper in steppers}) > 1:
        return None
    first, layout = steppers[0], {key: (array.shape[1:], array.dtype) for key, array in rows.items()}
    return steppers if first.on_host and first.action_key == "action" and first.layout == layout else None


def _write(outputs: Any, buffer: Any, rows: _Rows, index: int) -> None:
    found: Any = outputs._tensordict if type(outputs) is TensorDict else {}
    for key, row in rows.items():
        array = value.numpy(force=True) if _is_array(value := found.get(key)) else None
        if array is None or array.shape != row.shape[1:] or array.dtype != row.dtype:
            buffer[index].update_(outputs, keys_to_update=list(rows))
            return
        row[index] = array


def _is_array(value: Any) -> bool:
    is_dense = type(value) is torch.Tensor and value.layout is torch.strided and not value.is_nested
    return is_dense and value.is_cpu and value.dtype in NUMPY_DTYPES and not value.requires_grad
