"""Reading and writing the statistics of VecNorm and VecNormV2, whether or not their fixes are on."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from tensordict import MemoryMappedTensor, TensorDictBase
from tensordict.utils import NestedKey
from torch import Tensor
from torchrl.envs import EnvCreator, VecNorm, VecNormV2

from torchrl_devicefix.state.parent_env import env_of
from torchrl_devicefix.swap.steering import calling_instances

# On a normaliser: its counts, for as long as only resets and trials have raised them. None once it has seen a step.
COUNT_WITHOUT_STEPS = "_count_without_steps"


def leaves(*groups: TensorDictBase | None) -> list[Tensor]:
    return [leaf for group in groups if group is not None for leaf in group.values(True, True)]


def suffixed(key: NestedKey, suffix: str) -> NestedKey:
    return key + suffix if isinstance(key, str) else (*key[:-1], key[-1] + suffix)


def in_shared_memory(tensors: Iterable[Tensor]) -> bool:
    """Whether other processes can see all of them. ``is_shared()`` alone is true of any tensor on an accelerator."""
    shared = [t.device.type == "cpu" and (t.is_shared() or isinstance(t, MemoryMappedTensor)) for t in tensors]
    return bool(shared) and all(shared)


def is_lent(state: Mapping[str, Tensor]) -> bool:
    """Whether an EnvCreator is handing this state to a new env. Its envs are meant to share their statistics."""
    creators = calling_instances(EnvCreator, "__call__")
    return any(creator._share_memory and _contains(creator.state_dict(), state) for creator in creators)


def overwrite(tensor: Tensor, value: Tensor | float) -> None:
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        tensor[...] = value.to(tensor.device, tensor.dtype) if isinstance(value, Tensor) else value


def normalisers_of(module: torch.nn.Module) -> list[Any]:
    """The VecNorms and the stateful VecNormV2s within an env or a policy."""
    return [own for own in module.modules() if isinstance(own, VecNorm | VecNormV2) and getattr(own, "stateful", True)]


def counts_of(norm: Any) -> list[float]:
    """For each key, how much data the statistics rest on."""
    if isinstance(norm, VecNormV2):
        return [_count(norm._count, key) for key in norm.in_keys]
    return [_count(norm._td, suffixed(key, "_count")) for key in norm.in_keys]


def has_seen_no_step(norm: Any) -> bool:
    """Whether it has no statistics but those of resets, ``check_env_specs`` and an ``EnvCreator``'s probing."""
    counts = counts_of(norm)
    return not any(counts) or counts == vars(norm).get(COUNT_WITHOUT_STEPS)


@contextlib.contextmanager
def only_looking(norms: Iterable[Any]) -> Iterator[None]:
    """What the block teaches these normalisers is no statistics to speak of."""
    unsure = [
        norm
        for norm in norms
        if vars(norm).get(COUNT_WITHOUT_STEPS, ()) is not None and getattr(norm, "stateful", True)
    ]
    blank = [has_seen_no_step(norm) for norm in unsure]
    yield
    for norm, is_blank in zip(unsure, blank, strict=True):
        if not norm.frozen:
            vars(norm)[COUNT_WITHOUT_STEPS] = counts_of(norm) if is_blank else None


def _count(counts: TensorDictBase | None, key: NestedKey) -> float:
    count = None if counts is None else counts.get(key, None)
    return 0.0 if count is None else float(count.min())


def batch_dims(norm: Any, moment: Tensor) -> int:
    """How many leading dimensions of one of a VecNormV2's moments count envs."""
    env = env_of(norm)
    if norm.reduce_batch_dims or env is None:
        return norm._loc.batch_dims
    batch = env.base_env.batch_size
    return len(batch) if moment.shape[: len(batch)] == batch else norm._loc.batch_dims


def rebatch(moment: Tensor, shape: torch.Size, batch_dims: int) -> Tensor:
    """Give a moment that was kept for each env of one batch the ``shape`` of another's, by pooling the envs."""
    if moment.shape == shape:
        return moment
    frame = shape[batch_dims:]
    if moment.ndim < len(frame) or moment.shape[moment.ndim - len(frame) :] != frame:
        raise ValueError(f"statistics of shape {tuple(moment.shape)} do not fit values of shape {tuple(frame)}")
    if moment.ndim > len(frame):
        moment = moment.reshape(-1, *frame).mean(0)
    return moment.expand(shape)


def _contains(state: Mapping[str, Any], part: object) -> bool:
    return any(value is part or (isinstance(value, dict) and _contains(value, part)) for value in state.values())
