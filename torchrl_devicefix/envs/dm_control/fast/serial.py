"""A SerialEnv of DMControl envs writes their outputs straight into its buffer, with no tensordict for each."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.envs import SerialEnv, TransformedEnv
from torchrl.envs.libs import dm_control as stock

from torchrl_devicefix.devices.backends import CPU
from torchrl_devicefix.devices.packing import upload_packed
from torchrl_devicefix.envs.dm_control.fast.stepper import (
    FLAGS,
    NUMPY_DTYPES,
    READERS,
    Stepper,
    has_step_options,
    raised_flags,
    stepper_for,
)
from torchrl_devicefix.envs.stepping import transitions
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
        if not (workers and _is_dm_control(workers[0]) and _SERIAL.holds(self)):
            return upstream(tensordict)
        buffer = self.shared_tensordict_parent._get_str("next", None)
        if not (transitions.is_plain(tensordict, buffer.shape) and _is_flat_on_host(self, buffer)):
            return upstream(tensordict)
        entries, action = buffer._tensordict, tensordict._tensordict.get("action")
        rows = {key: tensor.numpy() for key, tensor in entries.items()}
        is_array = type(action) is torch.Tensor and action.dtype is not torch.bfloat16
        if is_array and (steppers := _steppers(workers, rows)):
            _simulate_each(workers, steppers, action.numpy(force=True), rows)
        elif self.device in (None, CPU) and all(worker.device == self.device for worker in workers):
            _step_each(workers, tensordict, buffer, rows)
        else:
            return upstream(tensordict)
        if self.device in (None, CPU):
            tensors = [tensor.clone() for tensor in entries.values()]
        else:
            tensors = upload_packed(list(entries.values()), self.device)
        return transitions.assembled(dict(zip(rows, tensors, strict=True)), self.device, buffer.shape)


def _is_dm_control(env: Any) -> bool:
    return isinstance(env.base_env if isinstance(env, TransformedEnv) else env, stock.DMControlWrapper)


def _is_flat_on_host(env: Any, buffer: Any) -> bool:
    entries = buffer._tensordict
    if entries.keys() != env._selected_step_keys or not all(map(_is_array, entries.values())):
        return _SERIAL.decline("the SerialEnv's buffer is nested, or is not of plain arrays on the host")
    if env.device not in (None, CPU):
        specs = {**env.full_observation_spec, **env.full_reward_spec}
        if any(spec.dtype is not entries[key].dtype for key, spec in specs.items()):
            return _SERIAL.decline("the SerialEnv casts its envs' outputs for its device")
    return True


def _is_array(value: Any) -> bool:
    return type(value) is torch.Tensor and value.is_cpu and value.dtype in NUMPY_DTYPES and not value.requires_grad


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


def _simulate_each(
    workers: list[Any], steppers: list[Stepper], actions: np.ndarray, rows: dict[str, np.ndarray]
) -> None:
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


def _step_each(workers: list[Any], tensordict: TensorDictBase, buffer: Any, rows: dict[str, np.ndarray]) -> None:
    """For envs with transforms, or with a ``_step`` of their own. Only their outputs take the short way."""
    layout = [(key, tensor.shape[1:], tensor.dtype) for key, tensor in buffer._tensordict.items()]
    for index, (worker, inputs) in enumerate(zip(workers, tensordict.copy(), strict=True)):
        outputs = worker._step(inputs)
        found = outputs._tensordict if type(outputs) is TensorDict else {}
        if all(_fits(found.get(key), shape, dtype) for key, shape, dtype in layout):
            for key, array in rows.items():
                array[index] = found[key].numpy(force=True)
        else:
            buffer[index].update_(outputs, keys_to_update=list(rows))


def _fits(value: Any, shape: torch.Size, dtype: torch.dtype) -> bool:
    return _is_array(value) and value.shape == shape and value.dtype is dtype
