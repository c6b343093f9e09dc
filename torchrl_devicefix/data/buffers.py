"""A replay buffer's own saves and loads, which tie those of its parts together."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torchrl import data

from torchrl_devicefix.data import held_back, prefetched, special_buffers, storage_files, stores, writers  # noqa: F401
from torchrl_devicefix.data.layout import STATE, held_rows_only, setting, within_buffer
from torchrl_devicefix.data.members import members_of
from torchrl_devicefix.devices.backends import is_accelerator
from torchrl_devicefix.state import envelope
from torchrl_devicefix.state.envelope import KEY
from torchrl_devicefix.state.host_copies import copy_state
from torchrl_devicefix.state.stateful import YES
from torchrl_devicefix.state.transaction import on_failure, on_success, transaction
from torchrl_devicefix.swap import Upstream, adds, changed_results, fix
from torchrl_devicefix.swap.steering import shadowed

_RECORD = f"{KEY}.pt"
_REQUIRED = ("_storage", "_sampler", "_writer", "_transforms", "_batch_size")


class SavedBuffer(data.ReplayBuffer):
    _undoes_failed_loads = adds(STATE)(YES)

    @fix(STATE)
    def state_dict(self, upstream: Upstream) -> dict[str, Any]:
        with _at_rest(self), within_buffer({}):
            state = upstream()
            state["_prefetch_state"], queue = prefetched.split_queue(state["_prefetch_state"])
            return {**state, KEY: _record(self, queue)}

    @fix(STATE)
    def load_state_dict(self, upstream: Upstream, state_dict: Mapping[str, Any]) -> None:
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"A replay buffer's state is a dict, but got a {type(state_dict).__name__}.")
        if missing := [key for key in _REQUIRED if key not in state_dict]:
            raise KeyError(f"The replay buffer's state is incomplete: it lacks {', '.join(map(repr, missing))}.")

        def cursor(path: tuple[str, ...]) -> int | None:
            state = state_dict["_writer"]
            for name in path:
                state = state.get(name, {})
            return state.get("_cursor") if isinstance(state, Mapping) else None

        record = _checked(state_dict.get(KEY))
        with _loading(self, record, cursor):
            queue = prefetched.queue_for(self, state_dict.get("_prefetch_state"), record)
            upstream({**state_dict, "_rng": None, "_prefetch_state": queue})
            if state_dict.get("_rng") is not None:
                prefetched.load_generator(self, *state_dict["_rng"])

    @fix(STATE)
    def dumps(self, upstream: Upstream, path: str | Path) -> None:
        def dump_queue(folder: Path, prefetch_state: dict[str, Any]) -> None:
            shared, queue = prefetched.split_queue(prefetch_state, pickled=True)
            type(self)._dump_prefetch_state(self, folder, shared)
            torch.save({**_record(self, queue), "rng": generator, "counts": _counts(folder)}, folder / _RECORD)

        with _at_rest(self), within_buffer({}), contextlib.ExitStack() as stack:
            generator = prefetched.generator_state(self)
            if self._rng is not None and is_accelerator(self._rng.device):  # upstream would note it as the CPU's
                stack.enter_context(shadowed(self, _rng=None))
            for member in members_of(self):  # upstream reads these files without a map_location
                state = copy_state(member.buffer._transform.state_dict())
                stack.enter_context(shadowed(member.buffer._transform, state_dict=lambda state=state: state))
            with shadowed(self, _dump_prefetch_state=dump_queue):
                upstream(path)

    @fix(STATE)
    def loads(self, upstream: Upstream, path: str | Path) -> None:
        folder = Path(path)
        if not (folder / "buffer_metadata.json").exists():
            raise FileNotFoundError(f"{folder} is not the dump of a replay buffer: it has no buffer_metadata.json.")

        def cursor(member: tuple[str, ...]) -> int | None:
            file = folder.joinpath("writer", *member, "metadata.json")
            with contextlib.suppress(OSError, ValueError, AttributeError):  # a user's writer has files of its own
                return json.loads(file.read_text()).get("cursor")
            return None

        def load_queue(folder: Path) -> Any:
            return prefetched.queue_for(self, type(self)._load_prefetch_state(self, folder), record)

        file = folder / _RECORD
        generators: list[torch.Generator] = []
        record = _checked(torch.load(file, map_location="cpu", weights_only=False) if file.exists() else None)
        if record.get("counts") != _counts(folder):  # stock torchrl has dumped over the rest since
            record = {}
        for part in ("sampler", "rng_state"):
            storage_files.check_files(folder / part)
        with _loading(self, record, cursor):
            with shadowed(self, _load_prefetch_state=load_queue, set_rng=generators.append):
                upstream(path)
            if state := record.get("rng") or next(((own.get_state(), "cpu") for own in generators), None):
                prefetched.load_generator(self, *state)

    @adds(STATE)
    def _compact_state_dict(self) -> dict[str, Any]:
        """For checkpoints that stock torchrl leaves the buffer out of, and so need not read: no unused rows."""
        with setting(held_rows_only, True):
            return self.state_dict()

    @adds(STATE)
    def _held_back_parts(self) -> dict[str, Any]:
        return held_back.parts_of(self._transform) if "_transform" in vars(self) else {}


@contextlib.contextmanager
def _at_rest(buffer: Any, notifies: bool = False) -> Iterator[None]:
    """No other thread samples or writes. Prefetching ones need the replay lock, so they finish first."""
    _ = buffer.storage  # builds one that was made with delayed_init
    with buffer._futures_lock:
        buffer.synchronize()
        # A thread that waits for data takes these two in this order.
        with buffer._readiness_condition if notifies else contextlib.nullcontext(), buffer._replay_lock:
            yield


def _record(buffer: Any, queue: Any) -> dict[str, Any]:
    members = {"/".join(member.path): member.state_dict() for member in members_of(buffer)}
    device = str(prefetched.device_of(buffer._storage))
    return envelope.stamp(members=members, queue=queue, device=device, compact=held_rows_only.get())


def _counts(folder: Path) -> list[str]:
    """The files of a dump that count its samples and its writes."""
    files = [folder / "buffer_metadata.json", *sorted((folder / "writer").rglob("metadata.json"))]
    return [file.read_text() for file in files]


def _checked(record: Any) -> Mapping[str, Any]:
    if record is not None:
        envelope.checked(record, "replay buffer", "members")
    return record or {}


@contextlib.contextmanager
def _loading(buffer: Any, record: Mapping[str, Any], cursor: Callable[[tuple[str, ...]], int | None]) -> Iterator[None]:
    """Around upstream's load, which takes over the saved buffer's settings and cannot be undone."""
    with _at_rest(buffer, notifies=True), transaction():
        members = list(members_of(buffer))
        saved = record.get("members") or {"/".join(member.path): {} for member in members}
        if len(saved) != len(members):
            raise ValueError(f"The state is that of {len(saved) - 1} buffers in an ensemble, not {len(members) - 1}.")
        batch_size, consumes = buffer._batch_size, buffer._consume_after_n_samples
        if buffer._rng is not None:
            on_failure(buffer._rng.set_state, buffer._rng.get_state())
        with contextlib.ExitStack() as stack:
            for member in members:
                stack.enter_context(member.loading(saved["/".join(member.path)], cursor(member.path)))
            with within_buffer({id(member.storage): member.layout for member in members}):
                yield
        resized = batch_size not in (None, buffer._batch_size)
        buffer._batch_size, buffer._consume_after_n_samples = batch_size or buffer._batch_size, consumes
        if resized or any(member.has_new_sampler or member.layout.shift for member in members):
            on_success(changed_results, STATE)
            buffer._prefetch_queue.clear()
        prefetched.move_queue(buffer, record.get("device"))
