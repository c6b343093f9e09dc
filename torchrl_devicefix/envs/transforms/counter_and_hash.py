"""TrajCounter and Hash, which keep a count and a table instead of tensors."""

from __future__ import annotations

import copy
from typing import Any

import torchrl.envs.transforms
from torchrl.envs import EnvCreator

from torchrl_devicefix.envs.transforms.rollback import Transform
from torchrl_devicefix.state import envelope
from torchrl_devicefix.swap import Fix, Upstream, adds, changed_results, fix
from torchrl_devicefix.swap.steering import calling_instances

FIX = Fix(
    "transforms.tallies",
    "TrajCounter and Hash lose their count and their table in a Compose, and Hash cannot load its state.",
    remedy="Both load what they saved.",
)
_NOTE = "traj_count"


class TrajCounter(torchrl.envs.transforms.TrajCounter, Transform):
    """``torchrl.envs.transforms.TrajCounter`` whose count is saved inside a Compose too, and is deep-copied."""

    @fix(FIX)
    def state_dict(self, upstream: Upstream, *args: Any, **kwargs: Any) -> Any:
        state = upstream(*args, **kwargs)
        if (metadata := _own_metadata(kwargs)) is not None:
            metadata[_NOTE] = envelope.stamp(count=state["traj_count"])
        return state

    @fix(FIX)
    def _load_from_state_dict(self, upstream: Upstream, state: Any, prefix: str, metadata: Any, *args: Any) -> None:
        upstream(state, prefix, metadata, *args)
        note = envelope.note(metadata, _NOTE)
        # An EnvCreator's envs share one counter, which each new env would set back.
        if note and not any(calling_instances(EnvCreator, "__call__")):
            if prefix and self._traj_count.value != note["count"]:
                changed_results(FIX)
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
    """``torchrl.envs.transforms.Hash`` that loads its table, inside a Compose too."""

    @fix(FIX)
    def state_dict(self, upstream: Upstream, *args: Any, **kwargs: Any) -> Any:
        if self._repertoire and (metadata := _own_metadata(kwargs)) is not None:
            envelope.add_record(metadata, lambda: {"table": self._repertoire}, "The table of a Hash is not saved")
        return upstream(*args, **kwargs)

    @fix(FIX)
    def _load_from_state_dict(self, upstream: Upstream, state: Any, prefix: str, metadata: Any, *args: Any) -> None:
        state = dict(state)
        saved = state.pop(f"{prefix}_repertoire", None)
        if self._repertoire is not None:
            record = envelope.read_record(metadata, "Hash") or {}
            self._repertoire.update(saved or record.get("table", {}))  # in place: it may be the caller's own dict
        upstream(state, prefix, metadata, *args)


def _own_metadata(options: dict[str, Any]) -> dict[str, Any] | None:
    """A Compose discards what ``state_dict`` returns, and a key of our own would stop stock from loading."""
    metadata = getattr(options.get("destination"), "_metadata", None)
    return None if metadata is None else metadata.setdefault(options.get("prefix", "")[:-1], {})
