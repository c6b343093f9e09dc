"""The batches that a buffer has drawn ahead, and the generator that it draws with."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch.utils._pytree import tree_leaves
from torchrl import data

from torchrl_devicefix.data import tables
from torchrl_devicefix.devices.backends import named, usable
from torchrl_devicefix.state import encoding


def split_queue(prefetch_state: Mapping[str, Any], pickled: bool = False) -> tuple[dict[str, Any], Any]:
    """Upstream's entry, and the batches that had to leave it.

    Those on an accelerator do not unpickle without it, and a plain ``torch.load`` refuses tensordicts.
    """
    queue = prefetch_state["queue"]
    leaves = tree_leaves(queue, is_leaf=lambda node: type(node) not in (dict, list, tuple))
    on_host = all(tensor.is_cpu for tensor in tables.tensors(queue).values())
    if on_host and (pickled or all(type(leaf) is torch.Tensor for leaf in leaves)):
        return dict(prefetch_state), None
    return {**prefetch_state, "queue": ()}, encoding.encode(queue, encoding.on_host)


def queue_for(buffer: Any, prefetch_state: Any, record: Mapping[str, Any]) -> Any:
    """Upstream's entry for this buffer. Too long a queue keeps the saved capacity, which upstream then refuses."""
    if not isinstance(prefetch_state, dict) or not isinstance(prefetch_state.get("queue"), list | tuple):
        return prefetch_state
    queue = prefetch_state["queue"]
    if record.get("queue") is not None:
        queue = encoding.decode(record["queue"], usable)
    if record.get("compact"):  # stock would not have loaded this buffer at all, let alone refused it
        queue = queue[: buffer._prefetch_cap]
    fits = len(queue) <= buffer._prefetch_cap and isinstance(prefetch_state.get("capacity"), int)
    return {**prefetch_state, "queue": queue, **({"capacity": buffer._prefetch_cap} if fits else {})}


def move_queue(buffer: Any, saved_device: str | None) -> None:
    """What was on the saved storage's device goes to this one's."""
    own = device_of(buffer._storage)
    if saved_device is not None and saved_device != str(own):
        was = usable(named(saved_device))
        for future in buffer._prefetch_queue:
            future._result = encoding.decode(encoding.encode(future.result()), lambda on: own if on == was else on)


def device_of(storage: Any) -> torch.device:
    device = getattr(storage, "device", None)
    return torch.device("cpu" if device in (None, "auto") else device)


def generator_state(buffer: Any) -> tuple[torch.Tensor, str] | None:
    return None if buffer._rng is None else (buffer._rng.get_state().clone(), str(buffer._rng.device))


def load_generator(buffer: Any, state: torch.Tensor, device: str) -> None:
    """A state fits only its own type of device. A buffer without a generator gets one if it can draw with it."""
    kind, own = device.partition(":")[0], buffer._rng
    if own is None:
        on_host = isinstance(buffer._sampler, data.PrioritizedSampler)
        wanted = buffer._sampler.device if on_host else device_of(buffer._storage)
        if wanted.type == kind:
            buffer.set_rng(torch.Generator(wanted).set_state(state.cpu().clone()))
    elif own.device.type == kind:
        own.set_state(state.cpu().clone())
