"""What a trainer's checkpoints leave out, although the rest of the run depends on it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torchrl.checkpoint import GlobalRNGState
from torchrl.collectors import BaseCollector
from torchrl.data import ReplayBuffer
from torchrl.objectives.utils import TargetNetUpdater
from torchrl.trainers import trainers

from torchrl_devicefix.state import envelope, resume_warning
from torchrl_devicefix.state.seeds import IS_ANOTHER_RUN
from torchrl_devicefix.state.stateful import load_parts
from torchrl_devicefix.state.transaction import on_success
from torchrl_devicefix.swap import changed_results
from torchrl_devicefix.trainers.hooks import AddedBuffer, AddedHook, behind, buffer_of, hooks_of, is_stateful

# Their states are plain in every format.
_KNOWN_HOOKS = (TargetNetUpdater, trainers.UpdateWeights, trainers.RewardNormalizer, trainers.CountFramesLog)
_PLAIN = (torch.Tensor, torch.device, torch.dtype, bool, int, float, str, bytes, type(None))


class Progress:
    """A checkpoint component. ``legacy`` adds the parts that only the ``Checkpoint`` format has components for."""

    def __init__(self, trainer: Any, legacy: bool) -> None:
        self._trainer, self._legacy = trainer, legacy

    def state_dict(self) -> dict[str, Any]:
        states = {}
        for name, part in self.parts().items():
            try:
                state = part.state_dict()
                if not _is_plain(state):  # torch.load would refuse the whole file
                    raise TypeError("it holds more than tensors and plain values")
                states[name] = state
            except Exception as error:  # stock torchrl would not have asked
                reason = str(error) or type(error).__name__
                resume_warning.warn(f"The checkpoint cannot hold the trainer's {name}: {reason}.")
        return envelope.stamp(parts=states)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state:  # empty where stock torchrl wrote the checkpoint
            parts, saved = self.parts(), envelope.checked(state, "trainer", "parts")
            if getattr(collector_of(self._trainer), "__dict__", {}).get(IS_ANOTHER_RUN):
                parts.pop("rng", None)
            if skipped := [name for name in parts if name not in saved]:
                resume_warning.warn(f"The checkpoint does not hold the trainer's {', '.join(skipped)}: left as built.")
            load_parts(parts, saved)
            on_success(changed_results, "trainers.resume")
            load_parts(self._parts_of_release_0_1(), saved)

    def parts(self) -> dict[str, Any]:
        trainer = self._trainer
        seen = {id(part) for part in _saved_by_stock(trainer)}
        parts = {}
        for name in ("greedy_module", "exploration_module", "target_net_updater", "replay_buffer"):
            part = getattr(trainer, name, None)
            if self._legacy and id(part) not in seen and is_stateful(part):
                parts[name] = AddedBuffer(name, part) if name == "replay_buffer" else part
            seen.add(id(part))
        seen.update(map(id, _inside_components(trainer)))
        counts: Counter[str] = Counter()
        for hook in hooks_of(trainer):
            if id(hook) not in seen and not isinstance(hook, BaseCollector | trainers.Trainer):
                seen.add(id(hook))
                counts[kind := type(hook).__name__] += 1
                name, added = f"{kind}_{counts[kind]}", AddedBuffer if isinstance(hook, ReplayBuffer) else AddedHook
                parts[name] = hook if isinstance(hook, _KNOWN_HOOKS) else added(name, hook)
        if self._legacy:
            parts["rng"] = GlobalRNGState()  # last, since loading another part may draw numbers
        return parts

    def _parts_of_release_0_1(self) -> dict[str, Any]:
        """It kept what the buffers' transforms hold back here, numbered through all the buffers."""
        trainer = self._trainer
        holders = [
            *(getattr(module, "replay_buffer", module) for module in trainer._modules.values()),
            trainer.replay_buffer,
        ]
        buffers = {id(holder): holder for holder in holders if hasattr(type(holder), "_held_back_parts")}
        named = [pair for buffer in buffers.values() for pair in buffer._held_back_parts().items()]
        steps = [part for name, part in named if name.startswith("MultiStepTransform")]
        return {f"MultiStepTransform_{number}": part for number, part in enumerate(steps, 1)}


def collector_of(trainer: Any) -> Any:
    """The offline-to-online trainers wrap theirs, and may not have built it yet."""
    outer = trainer.collector
    return outer.collector if hasattr(type(outer), "get_collector") and outer.collector is not None else outer


def _saved_by_stock(trainer: Any) -> Iterator[object]:
    for module in trainer._modules.values():
        yield from (module, behind(module), buffer_of(module), getattr(module, "scheduler", None))
    yield from (trainer.collector, trainer.loss_module, trainer._checkpoint_optimizer())


def _inside_components(trainer: Any) -> Iterator[object]:
    """What is saved along with a component, or by the user's own ``Checkpoint``."""
    for root in (trainer.loss_module, getattr(collector_of(trainer), "__dict__", {}).get("env")):
        if isinstance(root, torch.nn.Module):
            yield from root.modules()
    if trainer.checkpoint is not None:
        yield from trainer.checkpoint.components.values()


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict):
        return all(map(_is_plain, value.values()))
    return all(map(_is_plain, value)) if isinstance(value, list | tuple) else isinstance(value, _PLAIN)
