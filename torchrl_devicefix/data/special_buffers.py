"""Buffers that keep more than a storage, a sampler and a writer."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torchrl import data
from torchrl._utils import accept_remote_rref_invocation

from torchrl_devicefix.data.layout import STATE
from torchrl_devicefix.state.stateful import YES, guard_attributes
from torchrl_devicefix.state.transaction import transaction
from torchrl_devicefix.swap import Upstream, adds, fix


class SavedHindsightBuffer(data.HERReplayBuffer):
    @fix(STATE)
    def _storage_cache_key(self, upstream: Upstream, storage: Any) -> tuple[Any, ...]:
        """Upstream's holds the tensor of the last written slots, which can be compared only with itself."""
        length, _, is_full = upstream(storage)
        return length, (storage._last_cursor_index, storage._mutation_revision), is_full

    @fix(STATE)
    def load_state_dict(self, upstream: Upstream, state_dict: Mapping[str, Any]) -> None:
        upstream(dict(state_dict))  # it takes its own entry out


def _inherited(name: str) -> Any:
    def method(self: Any, upstream: Upstream, *args: Any, **kwargs: Any) -> Any:
        return accept_remote_rref_invocation(getattr(data.ReplayBuffer, name))(self, *args, **kwargs)

    return fix(STATE)(method)


class SavedRemoteBuffer(data.RemoteTensorDictReplayBuffer):
    """Upstream's has copies of its base's methods, which were taken before any fix was installed."""

    state_dict, load_state_dict, dumps, loads = map(_inherited, ("state_dict", "load_state_dict", "dumps", "loads"))


class SavedOfflineToOnlineBuffer(data.OfflineToOnlineReplayBuffer):
    """Its state has the form that its trainer hook gives it. The offline data is a setting."""

    _undoes_failed_loads = adds(STATE)(YES)

    @adds(STATE)
    def state_dict(self) -> dict[str, Any]:
        fractions = {"offline_fraction": self._offline_fraction, "base_offline_fraction": self._base_offline_fraction}
        return {"online_buffer": self._online_buffer.state_dict(), **fractions}

    @adds(STATE)
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        with transaction():
            guard_attributes(self, "_offline_fraction", "_base_offline_fraction")
            self._offline_fraction = state_dict["offline_fraction"]
            self._base_offline_fraction = state_dict["base_offline_fraction"]
            self._online_buffer.load_state_dict(state_dict["online_buffer"])
