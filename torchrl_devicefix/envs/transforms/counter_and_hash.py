"""TrajCounter and Hash, which keep a count and a table instead of tensors."""

from __future__ import annotations

import copy
from typing import Any

import torchrl.envs.transforms
from torchrl.envs import EnvCreator

from torchrl_devicefix.envs.transforms.rollback import Transform
from torchrl_devicefix.state import envelope
from torchrl_devicefix.swap import Fix, Upstream, adds, fix
from torchrl_devicefix.swap.steering import calling_instances

FIX = Fix(
    "transforms.tallies",
    "TrajCounter loses its count in a Compose, and Hash cannot load its state.",
    remedy="Both load what they saved.",
)
_NOTE = "traj_count"


class TrajCounter(torchrl.envs.transforms.TrajCounter, Transform):
    """``torchrl.envs.transforms.TrajCounter`` whose count is saved inside a Compose too, and is deep-copied."""

    @fix(FIX)
    def state_dict(self, upstream: Upstream, *args: Any, **kwargs: Any) -> Any:
        state = upstream(*args, **kwargs)
        # A Compose discards that. A key of our own would stop stock from loading, so the count goes in the metadata.
        if (metadata := getattr(kwargs.get("destination"), "_metadata", None)) is not None:
            note = envelope.stamp(count=state["traj_count"])
            metadata[kwargs.get("prefix", "")[:-1]] = {_NOTE: note}
        return state

    @fix(FIX)
    def _load_from_state_dict(self, upstream: Upstream, state: Any, prefix: str, metadata: Any, *args: Any) -> None:
        upstream(state, prefix, metadata, *args)
        note = envelope.note(metadata, _NOTE)
        # An EnvCreator's envs share one counter, which each new env would set back.
        if note and not any(calling_instances(EnvCreator, "__call__")):
            self._traj_count.value = note["count"]
            self._initialized |= note["count"] > 0  # so that the saved episode can go on without a reset

    @adds(FIX)
    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        twin = copy._reconstruct(self, memo, *self.__reduce_ex__(4))  # type: ignore[attr-defined]
        if self._traj_count is not None:  # upstream drops the counter, for an EnvCreator to put back
            twin._make_shared_value()
            twin._traj_count.value = self._traj_count.value
        return twin


class Hash(torchrl.envs.transforms.Hash, Transform):
    """``torchrl.envs.transforms.Hash`` that loads the state that it saves."""

    @fix(FIX)
    def _load_from_state_dict(self, upstream: Upstream, state: dict[str, Any], prefix: str, *args: Any) -> None:
        state = dict(state)
        saved = state.pop(f"{prefix}_repertoire", None)
        if saved is not None and self._repertoire is not None:
            self._repertoire.update(saved)  # in place: it may be the caller's own dict
        upstream(state, prefix, *args)
