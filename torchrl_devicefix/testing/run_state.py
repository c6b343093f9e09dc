"""Everything about a run that a resume has to bring back, as comparable values by attribute path."""

from __future__ import annotations

import functools
import hashlib
import sys
import types
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl.collectors import BaseCollector
from torchrl.data import ReplayBuffer
from torchrl.trainers import Trainer

from torchrl_devicefix.simulation import members, streams
from torchrl_devicefix.state import envelope

# Their objects are judged by their state dicts, and are searched for the user's own objects.
_FRAMEWORKS = {"torch", "torchrl", "tensordict", "torchrl_devicefix", "gymnasium", "gym", "dm_control"}
_NOT_SEARCHED = {"numpy", "mujoco", "ale_py", "omegaconf", "tqdm", "wandb", "ray", *sys.stdlib_module_names}
# What the frameworks and the plugin keep on the user's subclasses of theirs.
_BOOKKEEPING = ("_cache", "_seeds_", "_simulation_", "_parent", "_container", "_is_", "_input_batch_dims", "__")


def run_state(components: Mapping[str, Any]) -> dict[str, Any]:
    """The user's own attributes come first, since they are the likelier cause of a difference."""
    state = dict(_attributes(components))
    for name, component in components.items():
        state.update(leaves(name, _saved_state(component)))
    return state


def leaves(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping | TensorDictBase):
        for key, item in value.items():
            if key != envelope.KEY:
                yield from leaves(f"{path}.{key}", item)
    elif isinstance(value, list | tuple | deque):
        yield f"len({path})", len(value)
        for index, item in enumerate(value):
            yield from leaves(f"{path}[{index}]", item)
    elif isinstance(value, torch.Generator):
        yield from leaves(path, value.get_state())
    elif streams.is_stream(value):
        yield path, _digest(repr(list(leaves("", streams.stream_state(value)))).encode())
    elif isinstance(value, torch.Tensor) and not (torch.nn.parameter.is_lazy(value) or value.is_meta):
        data = value.detach().cpu().contiguous().reshape(-1)
        yield path, repr(data.item()) if data.numel() == 1 else _digest(data.view(torch.uint8).numpy().tobytes())
    elif isinstance(value, np.ndarray | np.generic):
        yield path, repr(value.item()) if value.size == 1 else _digest(value.tobytes())
    elif isinstance(value, bool | int | float | str | bytes | None):
        yield path, repr(value)
    elif isinstance(value, set | frozenset):
        yield path, repr(sorted(map(repr, value)))


def _digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=16).digest()


def _saved_state(component: Any) -> Any:
    if isinstance(component, ReplayBuffer):  # its rows that are yet to be written hold anything
        rows = component.storage[:] if len(component) else None
        return {"rows": rows, "writer": component.write_count}
    if isinstance(component, BaseCollector):  # workers take trajectory ids in any order
        carrier = vars(component).get("_carrier")
        state = component.state_dict() if carrier is not None or not vars(component).get("closed") else {}
        return {**state, "next_input": None if carrier is None else carrier.exclude("collector")}
    if isinstance(component, Trainer):
        parts = {name: getattr(component, name) for name in ("loss_module", "optimizer", "collector")}
        return {"collected_frames": component.collected_frames} | {k: _saved_state(v) for k, v in parts.items()}
    if isinstance(component, dict | list | tuple):
        return component
    return component.state_dict() if hasattr(type(component), "state_dict") else None


def _attributes(components: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    queue, seen = deque(components.items()), {}
    while queue:
        path, obj = queue.popleft()
        package = type(obj).__module__.partition(".")[0]
        if id(obj) in seen or isinstance(obj, torch.Tensor | TensorDictBase | type | types.ModuleType):
            continue
        seen[id(obj)] = obj
        if isinstance(obj, dict | list | tuple):
            items = obj.items() if isinstance(obj, dict) else enumerate(obj)
            queue.extend((f"{path}.{key}".replace("._modules.", "."), item) for key, item in items)
        elif isinstance(obj, types.MethodType | types.FunctionType | functools.partial):
            queue.extend((path, getattr(obj, name, None)) for name in ("__self__", "__wrapped__", "func"))
        elif isinstance(obj, types.SimpleNamespace) or package not in _NOT_SEARCHED:
            for name, value in members.attributes(obj).items():
                if not name.startswith(_BOOKKEEPING):
                    if package not in _FRAMEWORKS:
                        yield from leaves(f"{path}.{name}", value)
                    queue.append((f"{path}.{name}", value))
