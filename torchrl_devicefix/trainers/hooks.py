"""The objects behind a trainer's operations, and how the state of any of them is kept."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torchrl.trainers import trainers
from torchrl.trainers.algorithms.offline_to_online import OfflineToOnlineReplayBufferHook

from torchrl_devicefix.state import envelope, resume_warning
from torchrl_devicefix.state.checkpoints import guard_component
from torchrl_devicefix.state.stateful import YES, guard, guard_attributes
from torchrl_devicefix.state.transaction import transaction

_BUFFER_HOOKS = (trainers.ReplayBufferTrainer, OfflineToOnlineReplayBufferHook)


def hooks_of(trainer: Any) -> Iterator[Any]:
    """Those with a state dict. Stock torchrl saves one only if it is also given to ``register_module``."""
    for name, operations in vars(trainer).items():
        if name.endswith("_ops") and isinstance(operations, list):
            for timed, _ in operations:
                operation = getattr(timed, "__wrapped__", timed)
                while isinstance(operation, functools.partial):
                    operation = operation.func
                owner = behind(getattr(operation, "__self__", operation))
                if is_stateful(owner):
                    yield owner


def behind(hook: Any) -> Any:
    """What holds the state of a hook that only hands it on."""
    if isinstance(hook, trainers.TargetNetUpdaterHook):
        return hook.target_params_updater
    hands_on = any(getattr(type(hook), "state_dict", None) is kind.state_dict for kind in _BUFFER_HOOKS)
    return hook.replay_buffer if hands_on and is_stateful(hook.replay_buffer) else hook


def guard_in_trainer(component: Any) -> None:
    if hasattr(type(component), "get_collector"):  # it wraps a collector, which undoes its own load
        guard_attributes(component, "seed", "collector")
    else:
        guard_component(behind(component))


def buffer_of(hook: Any) -> Any:
    return hook.replay_buffer if isinstance(hook, _BUFFER_HOOKS) else None


def is_stateful(part: object) -> bool:
    method = getattr(type(part), "state_dict", None)
    declared_only = method is trainers.TrainerHookBase.state_dict
    return callable(method) and not declared_only and hasattr(part, "load_state_dict")


class Added:
    """A part that stock torchrl does not load, so one that does not fit must not stop the run."""

    _undoes_failed_loads = YES

    def __init__(self, name: str, part: Any) -> None:
        self._name, self._part = name, part

    def _load(self, state: Any) -> None:
        try:
            with transaction():
                guard(self._part)
                self._part.load_state_dict(state)
        except (ValueError, KeyError, RuntimeError, TypeError) as error:
            resume_warning.warn(f"The trainer's {self._name} stays as it is, since its state does not fit: {error}")


class AddedBuffer(Added):
    def state_dict(self) -> Any:
        return getattr(self._part, "_compact_state_dict", self._part.state_dict)()

    def load_state_dict(self, state: Any) -> None:
        self._load(state)


class AddedHook(Added):
    """Its state is sealed, because each format would change some of the Python values that a scheduler keeps."""

    def state_dict(self) -> Any:
        state = self._part.state_dict()
        if isinstance(state, dict) and any(map(callable, state.values())):  # settings, which stay the loading one's
            return envelope.seal(
                {"state": {key: value for key, value in state.items() if not callable(value)}, "partial": True}
            )
        return envelope.seal({"state": state})

    def load_state_dict(self, entry: Mapping[str, Any]) -> None:
        record = envelope.unseal(entry, "trainer")
        try:
            present = self._part.state_dict()
        except RuntimeError:  # one that cannot give its state now may still be able to load one
            present = {}
        state = _placed_like(present, record["state"])
        self._load({**present, **state} if record.get("partial") else state)


def _placed_like(present: Any, saved: Any) -> Any:
    """A record's tensors are on the host."""
    if isinstance(present, torch.Tensor) and isinstance(saved, torch.Tensor):
        return saved.to(present.device)
    if isinstance(present, dict) and isinstance(saved, dict):
        saved.update({key: _placed_like(present.get(key), value) for key, value in saved.items()})
    if type(saved) in (list, tuple) and type(present) is type(saved) and len(present) == len(saved):
        return type(saved)(map(_placed_like, present, saved))
    return saved
