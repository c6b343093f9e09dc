"""The steps that a buffer was given and has not stored yet, because they wait in a transform."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.envs.transforms import MultiStepTransform

from torchrl_devicefix.data.layout import STATE
from torchrl_devicefix.devices.backends import usable
from torchrl_devicefix.state import encoding
from torchrl_devicefix.state.encoding import decode_tensordict, encode_tensordict
from torchrl_devicefix.swap import Upstream, fix

_FROM_A_LOAD = "_buffer_was_loaded"
# Known by name, since importing them takes seconds.
_QUEUEING = {"MCAdvantage", "TopKRewardSelector"}


class WaitingSteps(MultiStepTransform):
    @fix(STATE)
    def _append_tensordict(self, upstream: Upstream, data: TensorDictBase) -> TensorDictBase:
        """Only the next write shows on which devices the loaded steps are needed."""
        if self.__dict__.pop(_FROM_A_LOAD, False) and self._buffer is not None:
            steps = self._buffer.clear_device_()
            for key, leaf in data.items(True, True):
                if isinstance(leaf, torch.Tensor) and steps.get(key, None) is not None:
                    steps.set(key, steps.get(key).to(leaf.device))
            self._buffer: Any = steps if data.device is None else steps.to(data.device)
        return upstream(data)


class _Steps:
    """The last steps that a ``MultiStepTransform`` was given. Release 0.1.0 kept this state in the trainer's."""

    def __init__(self, transform: Any) -> None:
        self._transform = transform

    def state_dict(self) -> dict[str, Any]:
        steps = self._transform._buffer
        return {"steps": None if steps is None else encode_tensordict(steps)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        steps = state.get("steps")
        vars(self._transform).update({"_buffer": steps and decode_tensordict(steps), _FROM_A_LOAD: True})


class _Queues:
    """The trajectories that wait for the rest of their group."""

    def __init__(self, transform: Any) -> None:
        self._transform = transform

    def state_dict(self) -> dict[str, Any]:
        queues = self._transform.queues
        groups = dict(getattr(queues, "_queues", queues))  # between processes they are kept in a manager
        content = {group: list(queue) for group, queue in groups.items()}, dict(getattr(self._transform, "_stats", {}))
        return {"queues": encoding.encode(content, encoding.on_host)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        groups, counts = encoding.decode(state["queues"], usable) if state else ({}, {})
        queues = self._transform.queues
        queues.clear()
        for group, queue in groups.items():
            for trajectory in queue:
                queues[group].append(trajectory) if isinstance(queues, dict) else queues.append(group, trajectory)
        getattr(self._transform, "_stats", {}).update(counts)


def parts_of(transform: torch.nn.Module) -> dict[str, Any]:
    """By kind and number, so that other transforms may come and go."""
    found: dict[str, list[Any]] = {}
    for kind, part in _waiting(transform):
        found.setdefault(kind, []).append(part)
    return {f"{kind}_{number}": part for kind, parts in found.items() for number, part in enumerate(parts, 1)}


def _waiting(transform: torch.nn.Module) -> Iterator[tuple[str, Any]]:
    for module in transform.modules():
        if isinstance(module, MultiStepTransform):
            yield "MultiStepTransform", _Steps(module)
        for kind in _QUEUEING.intersection(cls.__name__ for cls in type(module).__mro__):
            if "queues" in vars(module):  # a Ray actor keeps its own
                yield kind, _Queues(module)
