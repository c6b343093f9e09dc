"""The random generators that an env holds: NumPy's, Python's and torch's."""

from __future__ import annotations

import itertools
import random
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from torchrl_devicefix.simulation.digests import MOST_NODES, is_bulk
from torchrl_devicefix.simulation.kinds import SIMPLE, Kind, kind_of, process_streams, undeclared_kind_of
from torchrl_devicefix.simulation.members import WITH_NAMES, members, write_members
from torchrl_devicefix.state.classes import is_a, shadows_a_method
from torchrl_devicefix.state.transaction import on_failure

Path = tuple[Any, ...]
_BIT_GENERATORS = {
    own.__name__: own
    for own in (np.random.MT19937, np.random.PCG64, np.random.PCG64DXSM, np.random.Philox, np.random.SFC64)
}
_SPAWNING = "seed_sequence"


def stream_state(stream: Any) -> Any:
    if isinstance(stream, np.random.RandomState):
        return stream.get_state(legacy=False)
    if isinstance(stream, np.random.Generator):
        sequence = stream.bit_generator.seed_seq  # what its spawn() goes on from
        return dict(stream.bit_generator.state) | (
            {_SPAWNING: sequence.state} if isinstance(sequence, np.random.SeedSequence) else {}
        )
    return stream.getstate() if isinstance(stream, random.Random) else stream.get_state()


def set_stream_state(stream: Any, state: Any) -> None:
    if isinstance(state, dict):  # NumPy would read past the end of its buffer
        position = state["state"].get("pos", 0), state.get("buffer_pos", 0)
        if not (0 <= position[0] <= 624 and 0 <= position[1] <= 4):
            raise ValueError("a random stream's position is out of range")
    if isinstance(stream, np.random.Generator):
        stream.bit_generator.state = state
        if _SPAWNING in state and state[_SPAWNING]["pool_size"] <= 64:
            stream.bit_generator.__setstate__((state, np.random.SeedSequence(**state[_SPAWNING])))  # type: ignore[attr-defined]
    else:
        stream.setstate(state) if isinstance(stream, random.Random) else stream.set_state(state)


def write_stream(stream: Any, state: Any) -> None:
    """``set_stream_state``, which a failed transaction takes back."""
    guard_stream(stream)
    set_stream_state(stream, state)


def guard_stream(stream: Any) -> None:
    """A failed transaction takes the stream back to here."""
    on_failure(set_stream_state, stream, stream_state(stream))


def new_stream(state: Any, device: Any = "cpu") -> Any:
    stream: Any
    if isinstance(state, dict):
        if (cls := _BIT_GENERATORS.get(state["bit_generator"])) is None:
            raise ValueError(f"{state['bit_generator']!r} is none of NumPy's bit generators")
        stream = (np.random.RandomState if "has_gauss" in state else np.random.Generator)(cls(0))
    elif isinstance(state, tuple):
        stream = random.Random(0)
    else:
        import torch

        stream = torch.Generator(device)
    set_stream_state(stream, state)
    return stream


def unseeded_stream(bit_generator: str) -> np.random.Generator:
    return np.random.Generator(_BIT_GENERATORS[bit_generator]())


def read_process_streams() -> dict[str, Any]:
    return {name: stream_state(stream) for name, stream in process_streams().items()}


def write_process_streams(states: Mapping[str, Any]) -> None:
    for name, stream in process_streams().items():
        if name in states:
            write_stream(stream, states[name])


def is_stream(obj: Any) -> bool:
    return kind_of(obj) is Kind.STREAM


def device_of(stream: Any) -> str:
    return str(stream.device) if is_a(stream, "torch", "Generator") else "cpu"


def walk(roots: Mapping[str, Any], enters: Callable[[Any], bool] = lambda _: True) -> Iterator[tuple[Path, Any]]:
    """Each place that the roots lead to, nearest first, with what it holds. Data sets are not entered."""
    queue: deque[tuple[Path, Any]] = deque(((name,), root) for name, root in roots.items())
    seen = {id(root): root for root in roots.values()}
    for _ in itertools.takewhile(lambda _: queue, range(MOST_NODES)):
        path, holder = queue.popleft()
        kind = undeclared_kind_of(holder)
        if kind in (Kind.TENSOR, Kind.VIEW, Kind.CALLABLE) or is_bulk(holder, kind):
            continue
        for key, value in members(holder, kind).items():
            if type(value) not in SIMPLE and type(key) in (str, int):
                yield (*path, key), value
                if id(value) not in seen and enters(value):
                    seen[id(value)] = value
                    queue.append(((*path, key), value))


def streams_within(obj: Any) -> list[Any]:
    """Nearest first."""
    return list({id(value): value for _, value in walk({"": obj}) if is_stream(value)}.values())


def read_streams(roots: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Each stream's state, and the places that hold it."""
    found: dict[int, dict[str, Any]] = {}
    for path, value in walk(roots):
        if is_stream(value):
            found.setdefault(id(value), {"state": stream_state(value), "places": []})["places"].append(path)
    return list(found.values())


def write_streams(saved: list[tuple[Any, list[tuple[Any, Any]]]]) -> None:
    """Set each state in its places, given by holder and key. An object that has no stream there yet gets one."""
    taken: set[int] = set()
    for state, places in saved:
        views = [(holder, key, members(holder, undeclared_kind_of(holder))) for holder, key in places]
        present = (own.get(key) for _, key, own in views)
        stream = next((own for own in present if is_stream(own) and id(own) not in taken), None)
        if stream is not None:
            write_stream(stream, state)
        stream = new_stream(state) if stream is None else stream
        taken.add(id(stream))
        for holder, key, _ in views:
            own = members(holder, kind := undeclared_kind_of(holder))
            is_free = own.get(key) is None and kind in WITH_NAMES and not shadows_a_method(type(holder), key)
            if own.get(key) is not stream and kind is not Kind.FROZEN and (is_free or is_stream(own.get(key))):
                write_members(holder, kind, {**own, key: stream}, own)


def located(roots: Mapping[str, Any], saved: list[dict[str, Any]]) -> list[tuple[Any, list[tuple[Any, Any]]]]:
    """What ``read_streams`` gave, for ``write_streams``. Places that these roots do not lead to are left out."""
    holders = {(name,): root for name, root in roots.items()} | dict(walk(roots))
    return [
        (own["state"], [(holders[path[:-1]], path[-1]) for path in own["places"] if path[:-1] in holders])
        for own in saved
    ]
