"""Where data, an env and a policy are, and waiting for non-blocking copies between them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.base import _NESTED_TENSORS_AS_LISTS

from torchrl_devicefix.placement.devices import CPU, is_accelerator, wait_for


def devices_in(data: TensorDictBase) -> set[torch.device]:
    """The devices that hold the tensors of ``data``."""
    if data.device is not None:
        return {data.device}
    leaves = data.values(True, True, is_leaf=_NESTED_TENSORS_AS_LISTS)
    return {leaf.device for leaf in leaves if isinstance(leaf, torch.Tensor)}


def wait_for_copies(sources: Iterable[torch.device | None], destination: torch.device | None) -> None:
    """Block until non-blocking copies from ``sources`` can be read at ``destination``, and their sources reused."""
    if destination is None:
        return
    others = {source for source in sources if source is not None and source != destination}
    if destination.type == "cuda":  # it stages host memory at once and orders the rest on its streams
        others = {source for source in others if source.type != "cuda"}
    elif others:
        others.add(destination)
    for device in filter(is_accelerator, others):
        wait_for(device)


def spec_devices(env: Any) -> set[torch.device]:
    """Where an env keeps its data, which one without a ``device`` tells only through its specs."""
    specs = (*env.input_spec.values(True, True), *env.output_spec.values(True, True))
    return {spec.device or CPU for spec in specs if spec is not None}


def weights_device(policy: object) -> torch.device | None:
    """The one device of a policy's parameters. Buffers count only off the CPU, where none lands by default."""
    if not isinstance(policy, torch.nn.Module):
        return None
    devices = {parameter.device for parameter in policy.parameters()}
    devices = devices or {buffer.device for buffer in policy.buffers()} - {CPU}
    return devices.pop() if len(devices) == 1 and torch.device("meta") not in devices else None
