"""A SerialEnv of DMControl envs writes their outputs straight into its buffer, with no tensordict for each."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.envs import SerialEnv
from torchrl.envs.libs import dm_control as stock

from torchrl_devicefix.devices.backends import CPU
from torchrl_devicefix.devices.packing import upload_packed
from torchrl_devicefix.envs.dm_control.fast import transitions
from torchrl_devicefix.envs.dm_control.fast.stepper import (
    FLAGS,
    READERS,
    Stepper,
    has_step_options,
    raised_flags,
    stepper_for,
)
from torchrl_devicefix.swap import Fix, StandIn, Upstream, fix

FIX = Fix(
    "dm_control.fast_serial",
    "A SerialEnv spends most of a DMControl step on a tensordict for each env.",
    remedy="It steps the same envs without those, with the same results.",
    after="torchrl.envs.libs.dm_control",
)


def _has_options(env: Any) -> str | None:
    if env.is_closed or not env.__dict__.get("_owns_workers", True):
        return "the SerialEnv has not started, or is a view of another"
    if not env._use_buffers or env._non_tensor_keys or type(env.shared_tensordict_parent) is not TensorDict:
        return "the SerialEnv's envs do not share one buffer of tensors"
    return None


_SERIAL = StandIn(FIX, SerialEnv, "select_and_clone", wraps=("_step",), unless=_has_options)
_WORKER = StandIn(FIX, stock.DMControlWrapper, *READERS, "_step", unless=has_step_options)


class _FastSerial(SerialEnv):
    @fix(FIX)
    def _step(self, upstream: Upstream, tensordict: TensorDictBase) -> TensorDictBase:
        workers = self.__dict__.get("_envs")
        if not (workers and isinstance(workers[0], stock.DMControlWrapper) and _SERIAL.holds(self)):
            return upstream(tensordict)
        buffer = self.shared_tensordict_parent._get_str("next", None)
        action = tensordict._tensordict.get("action") if transitions.is_plain(tensordict, buffer.shape) else None
        if type(action) is not torch.Tensor or action.dtype is torch.bfloat16 or not _is_flat_on_host(self, buffer):
            return upstream(tensordict)
        rows = {key: tensor.numpy() for key, tensor in buffer._tensordict.items()}
        if (steppers := _steppers(workers, rows)) is None:
            return upstream(tensordict)
        _step_each(workers, steppers, action.numpy(force=True), rows)
        tensors = [torch.from_numpy(array.copy()) for array in rows.values()]
        if self.device not in (None, CPU):
            tensors = upload_packed(tensors, self.device)
        return transitions.assembled(dict(zip(rows, tensors, strict=True)), self.device, buffer.shape)


def _is_flat_on_host(env: Any, buffer: TensorDict) -> bool:
    entries, outputs = buffer._tensordict, env._selected_step_keys
    if entries.keys() != outputs or not all(type(t) is torch.Tensor and t.is_cpu for t in entries.values()):
        return _SERIAL.decline("the SerialEnv's buffer is nested, or is not on the host")
    if env.device not in (None, CPU) and env.reward_spec.dtype is not entries["reward"].dtype:
        return _SERIAL.decline("the SerialEnv casts its envs' outputs for its device")
    return not any(tensor.dtype in (torch.float16, torch.bfloat16) for tensor in entries.values())


def _steppers(workers: list[Any], rows: dict[str, np.ndarray]) -> list[Stepper] | None:
    """The stepper of each env, if all their outputs are laid out as the buffer is."""
    layout = {key: (array.shape[1:], array.dtype) for key, array in rows.items()}
    steppers = []
    for worker in workers:
        stepper = stepper_for(worker, _WORKER) if isinstance(worker, stock.DMControlWrapper) else None
        if stepper is None or not (stepper.on_host and stepper.action_is_array and stepper.action_key == "action"):
            return None
        if stepper.layout != layout:
            return None
        steppers.append(stepper)
    return steppers


def _step_each(workers: list[Any], steppers: list[Stepper], actions: np.ndarray, rows: dict[str, np.ndarray]) -> None:
    rewards = rows["reward"]
    for flag in FLAGS:
        rows[flag][:] = False
    for index, (worker, stepper, action) in enumerate(zip(workers, steppers, actions, strict=True)):
        frame, reward = stepper.simulate(worker, action)
        rewards[index] = reward
        arrays = frame.observation if stepper.has_native_shapes else stepper.read(frame, reward)
        for key, value in arrays.items():
            rows[key][index] = value
        for flag in raised_flags(frame):
            rows[flag][index] = True
