"""One storage with its sampler and writer. A buffer is one member, and an ensemble has one for each of its buffers."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torchrl import data

from torchrl_devicefix.data import held_back, samplers
from torchrl_devicefix.data.layout import STATE, Layout
from torchrl_devicefix.state.host_copies import copy_state
from torchrl_devicefix.state.stateful import guard, guard_contents, guard_module, save_parts
from torchrl_devicefix.state.transaction import on_success
from torchrl_devicefix.swap import changed_results
from torchrl_devicefix.swap.steering import shadowed


class Member:
    def __init__(self, buffer: Any, path: tuple[str, ...]) -> None:
        self.buffer, self.path = buffer, path
        self.storage, self.sampler, self.writer = buffer._storage, buffer._sampler, buffer._writer
        self.layout = Layout()
        self.has_new_sampler = False
        # With sync=False the buffer keeps its priorities beside a uniform sampler.
        self._beside = vars(buffer).get("_prioritized_sampler")

    def state_dict(self) -> dict[str, Any]:
        """What torchrl's own state leaves out."""
        state: dict[str, Any] = {"held_back": save_parts(held_back.parts_of(self.buffer._transform))}
        if self.path:
            state["transform"] = copy_state(self.buffer._transform.state_dict())
        if isinstance(self.storage, data.StorageEnsemble):
            return state
        state |= {
            "sampler": samplers.family_of(self.sampler),
            "remaining_batches": vars(self.sampler).get("_remaining_batches"),
        }
        if isinstance(self.storage, data.TensorStorage | data.ListStorage):
            state |= {"ndim": self.storage.ndim, "full": self.storage._is_full, "last": self.storage._last_cursor_index}
        if self._beside is not None:
            state["priorities"] = self._beside.state_dict()
            state["prioritized_writes"] = self.buffer._prioritized_sampler_write_count
        return state

    @contextlib.contextmanager
    def loading(self, saved: Mapping[str, Any], cursor: int | None) -> Iterator[None]:
        """Around upstream's load. ``saved`` is from ``state_dict``, or empty where stock torchrl wrote the state."""
        if saved.get("ndim", self.storage.ndim) != self.storage.ndim:
            raise ValueError(f"The saved storage has ndim={saved['ndim']}, and this one ndim={self.storage.ndim}.")
        self._guard()
        self.layout.cursor = cursor if isinstance(self.writer, data.RoundRobinWriter) else None
        self.layout.was_full = saved.get("full")
        family = samplers.family_of(self.sampler)
        self.has_new_sampler = saved.get("sampler", family) != family
        settings = [(self.sampler, name) for name in samplers.SETTINGS] + [(self.writer, "_rank_key")]
        kept = [(part, name, vars(part)[name]) for part, name in settings if name in vars(part)]
        if isinstance(self.writer, data.RoundRobinWriter) and self.writer.tracks_generations:
            self.writer._generation = None
        if isinstance(self.sampler, data.PrioritizedSampler):
            self.sampler._maybe_init_from_storage(self.storage)  # later, it would wipe the loaded priorities
        skipped = dict.fromkeys(("loads", "load_state_dict") if self.has_new_sampler else (), lambda _: None)
        with shadowed(self.sampler, **skipped):
            yield
        for part, name, value in kept:
            setattr(part, name, value)
        if "transform" in saved:
            self.buffer._transform.load_state_dict(saved["transform"])
        for name, part in held_back.parts_of(self.buffer._transform).items():
            part.load_state_dict(saved.get("held_back", {}).get(name, {}))
        if not isinstance(self.storage, data.StorageEnsemble):
            self._settle_writer(saved.get("last"))
            self._settle_sampler(saved)
        is_plain = type(self.sampler) is data.RandomSampler and self._beside is None and not saved.get("held_back")
        if not is_plain or self.layout.grown or self.has_new_sampler:  # stock restores only a plain buffer as it was
            on_success(changed_results, STATE)

    def _guard(self) -> None:
        """torchrl's loads bind attributes anew or set shared counters. A storage of torchrl's sees to its own rows."""
        for part in filter(lambda part: part is not None, (self.buffer, self.sampler, self.writer, self._beside)):
            guard_contents(vars(part))
            for value in vars(part).values():
                if part is not self.buffer or not isinstance(value, TensorDictBase | torch.Tensor):  # as in a data set
                    guard_contents(value)
        if not isinstance(self.storage, data.TensorStorage | data.ListStorage | data.StorageEnsemble):
            guard(self.storage)
        guard_contents(vars(self.storage))
        for name in ("_len_value", "_last_cursor_index_value"):
            guard_contents(vars(self.storage).get(name))
        guard_module(self.buffer._transform)

    def _settle_writer(self, last: int | None) -> None:
        layout, writer = self.layout, self.writer
        if layout.rows is not None and layout.cursor is not None:
            writer._cursor = layout.cursor
            if layout.grown and writer._generation is not None:
                writer._generation = layout.reordered(writer._generation)
            if layout.shift and isinstance(writer, data.TensorDictRoundRobinWriter):
                on_success(self._renumber_entries)
        if isinstance(self.storage, data.TensorStorage):  # slices must not run on from the newest row to the oldest
            if isinstance(writer, data.RoundRobinWriter) and len(self.storage) and (last is None or layout.grown):
                last = (writer._cursor - 1) % self.storage._len_along_dim0 if writer._write_count else None
            self.storage._set_last_cursor(last)

    def _renumber_entries(self) -> None:
        """This writer notes each entry's slot in the entry."""
        rows = self.storage._storage
        for group in rows if isinstance(rows, list) else [rows]:
            if isinstance(group, TensorDict) and (slots := group.get("index", None)) is not None:
                slots = slots if group is not rows else slots[: self.layout.rows]
                slots.copy_(self.layout.renumbered(slots))

    def _settle_sampler(self, saved: Mapping[str, Any]) -> None:
        oldest = self.layout.cursor or 0
        if self.has_new_sampler:
            samplers.settle(self.sampler, self.storage, Layout())
            on_success(samplers.restart, self.sampler, self.storage, self.writer, oldest)
        else:
            samplers.settle(self.sampler, self.storage, self.layout)
            if saved.get("remaining_batches") is not None:
                self.sampler._remaining_batches = saved["remaining_batches"]
        if self._beside is not None:
            self._settle_priorities_beside(saved)

    def _settle_priorities_beside(self, saved: Mapping[str, Any]) -> None:
        self._beside._maybe_init_from_storage(self.storage)
        self._beside.load_state_dict(saved["priorities"]) if "priorities" in saved else self._beside._empty()
        samplers.settle(self._beside, self.storage, self.layout)
        seen, rows = saved.get("prioritized_writes", 0), len(self.storage)
        if self.layout.grown:  # the buffer takes the count of writes for the slot of the next
            seen, self.writer._write_count = max(0, rows - (self.writer._write_count - seen)), rows
        self.buffer._prioritized_sampler_write_count = seen


def members_of(buffer: Any, path: tuple[str, ...] = ()) -> Iterator[Member]:
    yield Member(buffer, path)
    for number, inner in enumerate(vars(buffer).get("_rbs", ())):
        yield from members_of(inner, (*path, str(number)))
