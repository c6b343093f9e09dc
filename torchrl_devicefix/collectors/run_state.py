"""The parts of a Collector's record. Each saves and loads one thing that stock's state leaves out."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from torchrl_devicefix.devices.backends import CPU, devices_named, started_devices
from torchrl_devicefix.state import resume_warning, streams
from torchrl_devicefix.state.encoding import decode_tensordict, encode_tensordict
from torchrl_devicefix.state.host_copies import copy_state
from torchrl_devicefix.state.pending_trajectories import PendingTrajectories
from torchrl_devicefix.state.stateful import Stateful, guard, guard_attributes, guard_contents
from torchrl_devicefix.state.transaction import on_failure, on_success

DEFERRED_STREAMS = "_streams_after_load"


def episode_parts(collector: Any) -> dict[str, Stateful]:
    """What counts only where the saved episodes go on."""
    return {"carrier": Carrier(collector), "trajectories": PendingTrajectories(collector)}


def stream_parts(collector: Any) -> dict[str, Stateful]:
    return {"random": Streams(collector), "generators": Generators(collector)}


def guard_counters(collector: Any) -> None:
    """For what upstream's own load changes, in any kind of collector."""
    guard_attributes(collector, "_frames", "_iter", "_carrier", "_acknowledged_policy_version")
    guard(collector._traj_pool)
    on_failure(collector._load_progress_state_dict, collector._progress_state_dict())
    if (tracker := collector.policy_version_tracker) is not None:
        on_failure(setattr, tracker, "version", tracker.version)
    for container in vars(collector).get("_traj_assembly") or ():
        guard_contents(container)


@dataclass
class Carrier:
    """The input of the next step."""

    collector: Any

    def state_dict(self) -> Any:
        return encode_tensordict(self.collector._carrier)

    def load_state_dict(self, encoded: Any) -> None:
        collector, current = self.collector, self.collector._carrier

        def place(saved: torch.Tensor, own: torch.Tensor | None) -> torch.Tensor:
            return saved.to(collector.env_device or CPU) if own is None else saved.to(own.device, own.dtype)

        carrier = decode_tensordict(encoded)
        if not collector.track_traj_ids:
            carrier.pop("collector", None)
        elif "collector" not in carrier:
            carrier.set("collector", current.get("collector").cpu().clear_device_())
        carrier = carrier.apply(place, current, default=None, filter_empty=False)
        collector._carrier = carrier if current.device is None else carrier.to(current.device)


@dataclass
class Streams:
    """The process's random streams. A Checkpoint sets them. Other loads leave them alone until collecting starts."""

    collector: Any

    def state_dict(self) -> Mapping[str, Any]:
        due, _ = streams.still_due(vars(self.collector).get(DEFERRED_STREAMS))
        return {**streams.read_streams(self._devices(), with_python=True), **due}

    def load_state_dict(self, states: Mapping[str, Any]) -> None:
        if getattr(self.collector, "worker_idx", None) is None and streams.belong_to_this_load(states):
            on_success(self._set, states)  # last, since loading another component may draw
        else:
            vars(self.collector)[DEFERRED_STREAMS] = streams.deferred(states)

    def take_effect(self) -> None:
        due, used = streams.still_due(vars(self.collector).pop(DEFERRED_STREAMS, None))
        self._set(due)
        if used:
            names = ", ".join({"python": "Python's", "numpy": "NumPy's"}.get(own, f"torch's on {own}") for own in used)
            resume_warning.warn(
                f"The script has used random streams ({names}) between the load and the first batch, before they were "
                "restored, so the run may differ from the saved one. To resume exactly, load the collector in a "
                "Checkpoint, with the saved run's seed or none."
            )

    def _set(self, states: Mapping[str, Any]) -> None:
        if states:
            streams.set_streams(states, {*self._devices(), *devices_named(states)})

    def _devices(self) -> tuple[torch.device | None, ...]:
        # A policy that is a function may draw on a device that nothing tells of.
        return self.collector.policy_device, self.collector.env_device, *started_devices()


@dataclass
class Generators:
    """The policy's own random streams."""

    collector: Any

    def state_dict(self) -> dict[str, torch.Tensor]:
        return {name: generator.get_state() for name, generator in self._all().items()}

    def load_state_dict(self, states: Mapping[str, torch.Tensor]) -> None:
        for name, generator in self._all().items():
            if name in states:
                on_failure(generator.set_state, generator.get_state())
                generator.set_state(states[name])

    def _all(self) -> dict[str, torch.Generator]:
        return streams.generators_of(getattr(self.collector, "_policy_w_state_dict", None))


@dataclass
class OriginalPolicy:
    """What the user's policy has learnt, or annealed, since the collector's copy on another device was updated."""

    collector: Any
    strict: bool = True

    def state_dict(self) -> dict[str, Any] | None:
        if (original := self._original()) is None:
            return None
        changes = copy_state(original.state_dict())
        for key, value in copy_state(self.collector._policy_w_state_dict.state_dict()).items():
            if isinstance(value, torch.Tensor) and key in changes and torch.equal(value, changes[key]):
                del changes[key]
        return changes

    def load_state_dict(self, changes: dict[str, Any]) -> None:
        if (original := self._original()) is not None:
            for key, value in self.collector._policy_w_state_dict.state_dict().items():
                changes.setdefault(key, value)  # in place, since its _metadata is the original policy's
            guard(original)
            original.load_state_dict(changes, strict=self.strict)

    def _original(self) -> torch.nn.Module | None:
        original = self.collector._orig_policy
        return None if original is getattr(self.collector, "_policy_w_state_dict", original) else original
