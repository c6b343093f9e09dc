"""Where data, an env and a policy are."""

from __future__ import annotations

from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.base import _NESTED_TENSORS_AS_LISTS

from torchrl_devicefix.devices.backends import CPU


def default_device() -> torch.device:
    """``torch.get_default_device``, which torch.compile cannot trace."""
    return torch.empty(0).device


def devices_in(data: TensorDictBase) -> set[torch.device]:
    """The devices that hold the tensors of ``data``."""
    if data.device is not None:
        return {data.device}
    leaves = data.values(True, True, is_leaf=_NESTED_TENSORS_AS_LISTS)
    return {leaf.device for leaf in leaves if isinstance(leaf, torch.Tensor)}


def spec_devices(env: Any) -> set[torch.device]:
    """Where an env keeps its data, which one without a ``device`` tells only through its specs."""
    specs = (*env.input_spec.values(True, True), *env.output_spec.values(True, True))
    return {spec.device or CPU for spec in specs if spec is not None}


def weights_device(module: object, or_first: bool = False) -> torch.device | None:
    """The one real device of a module's parameters. Buffers count only off the CPU, where none lands by default.

    Where that gives no answer, ``or_first`` takes the device of the first tensor of any kind, meta included.
    """
    if not isinstance(module, torch.nn.Module):
        return None
    devices = [parameter.device for parameter in module.parameters()]
    telling = set(devices) or set(devices := [buffer.device for buffer in module.buffers()]) - {CPU}
    if len(telling) == 1 and (device := telling.pop()).type != "meta":
        return device
    return devices[0] if or_first and devices else None
