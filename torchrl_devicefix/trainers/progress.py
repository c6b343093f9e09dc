"""What a trainer's checkpoints leave out, although the rest of the run depends on it."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torchrl.checkpoint import GlobalRNGState
from torchrl.data import ReplayBuffer
from torchrl.envs.transforms import MultiStepTransform
from torchrl.objectives.utils import TargetNetUpdater
from torchrl.trainers import trainers

from torchrl_devicefix.state import envelope
from torchrl_devicefix.state.components import load_parts
from torchrl_devicefix.state.host_copies import decode_tensordict, encode_tensordict
from torchrl_devicefix.state.seeds import IS_ANOTHER_RUN

_STATEFUL_HOOKS = (TargetNetUpdater, trainers.UpdateWeights, trainers.RewardNormalizer, trainers.CountFramesLog)
_PLAIN = (torch.Tensor, torch.device, torch.dtype, bool, int, float, str, bytes, type(None))


class Progress:
    """A checkpoint component. ``legacy`` adds the parts that only the ``Checkpoint`` format has components for."""

    def __init__(self, trainer: Any, legacy: bool) -> None:
        self._trainer, self._legacy = trainer, legacy

    def state_dict(self) -> dict[str, Any]:
        states = {}
        for name, part in self.parts().items():
            state = part.state_dict()
            if _is_plain(state):
                states[name] = state
            else:  # torch.load would refuse the whole file
                warnings.warn(
                    f"The legacy checkpoint format cannot hold the trainer's {name}. Pass checkpoint=Checkpoint().",
                    stacklevel=2,
                )
        return envelope.stamp(parts=states)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state:  # empty where stock torchrl wrote the checkpoint
            parts = self.parts()
            if getattr(collector_of(self._trainer), "__dict__", {}).get(IS_ANOTHER_RUN):
                parts.pop("rng", None)
            load_parts(parts, envelope.checked(state, "trainer", "parts"))

    def parts(self) -> dict[str, Any]:
        trainer = self._trainer
        registered = [getattr(module, "replay_buffer", module) for module in trainer._modules.values()]
        named = {name: getattr(trainer, name, None) for name in ("greedy_module", "exploration_module")}
        named |= {"target_net_updater": trainer.target_net_updater, "replay_buffer": trainer.replay_buffer}
        seen = {id(part) for part in registered}
        parts = {}
        for name, part in named.items():
            if self._legacy and id(part) not in seen and hasattr(part, "load_state_dict"):
                parts[name] = part
            seen.add(id(part))
        counts: Counter[str] = Counter()
        for hook in _hooks(trainer):
            if isinstance(hook, _STATEFUL_HOOKS) and id(hook) not in seen:
                seen.add(id(hook))
                counts[kind := type(hook).__name__] += 1
                parts[f"{kind}_{counts[kind]}"] = hook
        for index, transform in enumerate(_multi_step_transforms([*registered, trainer.replay_buffer]), 1):
            parts[f"MultiStepTransform_{index}"] = _HeldBackSteps(transform)
        if self._legacy:
            parts["rng"] = GlobalRNGState()  # last, since loading another part may draw numbers
        return parts


def collector_of(trainer: Any) -> Any:
    """The offline-to-online trainers wrap theirs, and may not have built it yet."""
    outer = trainer.collector
    return outer.collector if hasattr(type(outer), "get_collector") and outer.collector is not None else outer


class _HeldBackSteps:
    """The last transitions that a buffer was given, which wait in its transform for their successors."""

    def __init__(self, transform: Any) -> None:
        self._transform = transform

    def state_dict(self) -> dict[str, Any]:
        steps = self._transform._buffer
        return {"steps": None if steps is None else encode_tensordict(steps)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        # A trainer writes to its buffer from the host.
        self._transform._buffer = None if state["steps"] is None else decode_tensordict(state["steps"]).cpu()


def _multi_step_transforms(components: list[Any]) -> list[MultiStepTransform]:
    buffers = {id(component): component for component in components if isinstance(component, ReplayBuffer)}
    transforms = [vars(buffer).get("_transform") for buffer in buffers.values()]
    modules = [module for transform in transforms if transform is not None for module in transform.modules()]
    return [module for module in modules if isinstance(module, MultiStepTransform)]


def _hooks(trainer: Any) -> Iterator[object]:
    """The objects behind the registered operations. Only ``register_module`` gets one into a checkpoint."""
    for name, operations in vars(trainer).items():
        if name.endswith("_ops") and isinstance(operations, list):
            for timed, _ in operations:
                operation = getattr(timed, "__wrapped__", timed)
                owner = getattr(operation, "__self__", operation)
                yield getattr(owner, "target_params_updater", owner)


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict):
        return all(map(_is_plain, value.values()))
    return all(map(_is_plain, value)) if isinstance(value, list | tuple) else isinstance(value, _PLAIN)
