"""The random streams of an evaluation. They begin as copies of the process's, and go on by themselves from there."""

from __future__ import annotations

import os
import random
import threading
import weakref
import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch

from torchrl_devicefix.devices.backends import devices_named, started_devices
from torchrl_devicefix.devices.own_generators import DrawingFrom, has_generators
from torchrl_devicefix.state import codec
from torchrl_devicefix.state.guards import guard_attributes
from torchrl_devicefix.state.streams import read_streams, set_streams, thread_count_kept
from torchrl_devicefix.swap import Upstream

_NOT_TORCHS = ("python", "numpy", "vmas")
# The threads of these libraries only move data and logs about.
_NEVER_DRAW = (
    "multiprocessing.",
    "tqdm.",
    "tensorboard.",
    "wandb.",
    "torchrl.collectors._evaluator.",
    "torchrl.weight_update.",
)
_seedings = 0


class _Current(threading.local):
    """The evaluation that this thread is in: its process, its generators, and the default streams that it has taken."""

    process: int | None = None
    generators: dict[str, torch.Generator] | None = None
    swapped: Collection[str] = ()


_current = _Current()


class Moment(NamedTuple):
    """The process's streams at a request, read in the thread that makes it."""

    seedings: int
    states: dict[str, Any]

    @staticmethod
    def now(*devices: torch.device | None) -> Moment:
        return Moment(_seedings, read_streams({*devices, *started_devices()}, with_python=True))


class Streams:
    """They begin anew from the process's streams after each ``torch.manual_seed``, so that a seed repeats a result."""

    def __init__(self) -> None:
        self.states: dict[str, Any] = {}
        self.seedings = _seedings

    def load_state_dict(self, states: Mapping[str, Any]) -> None:
        guard_attributes(self, "states", "seedings")
        self.states, self.seedings = dict(states), _seedings

    def go_on_from(self, states: Mapping[str, Any]) -> None:
        """``load_state_dict`` from within ``drawing``."""
        self.load_state_dict(states)
        generators = _current.generators or {}
        for name in generators.keys() & states.keys():
            generators[name].set_state(states[name])
        set_streams(
            {name: states[name] for name in states if name in _current.swapped}, devices_named(_current.swapped)
        )

    @contextmanager
    def drawing(self, moment: Moment, in_background: bool = False) -> Iterator[None]:
        """In the background, NumPy's and Python's streams stay training's, since neither has one for each thread."""
        if _current.process == os.getpid():
            yield
            return
        if moment.seedings != self.seedings:
            self.seedings = moment.seedings
            self.states = {name: own for name, own in self.states.items() if _outlasts_a_seeding(name, moment.states)}
        is_alone = not (in_background or _another_thread_may_draw())
        start = (moment.states if is_alone or in_background else _apart_from(moment.states)) | self.states
        of_torch = {name: start[name] for name in moment.states if name not in _NOT_TORCHS}
        swapped = {
            name: start[name] for name in moment.states if is_alone or (name in _NOT_TORCHS and not in_background)
        }
        end: dict[str, Any] = {}
        with ExitStack() as stack:
            stack.enter_context(thread_count_kept())
            stack.callback(vars(_current).clear)
            _current.process, _current.swapped = os.getpid(), swapped.keys()
            stack.enter_context(_in_place_of_the_defaults(swapped, end))
            if not is_alone:
                stack.enter_context(_from_generators(of_torch, end))
            yield
        self.states = self.states | end


# Not on the recorder, whose pickle would then need the plugin.
_of_owner: weakref.WeakKeyDictionary[Any, Streams] = weakref.WeakKeyDictionary()


def streams_of(owner: object) -> Streams:
    return _of_owner.setdefault(owner, Streams())


@contextmanager
def streams_left_alone(*devices: torch.device | None) -> Iterator[None]:
    """For building, reading and closing an evaluation's env."""
    with Streams().drawing(Moment.now(*devices)):
        yield


def note_seeding(upstream: Upstream, seed: Any) -> torch.Generator:
    """A stream that was seeded again looks like one that has not moved, so the call itself has to be seen."""
    global _seedings
    if _current.process != os.getpid():
        _seedings += 1
    elif _current.generators is not None:
        for generator in _current.generators.values():
            generator.manual_seed(int(seed))
        return _current.generators["cpu"]
    return upstream(seed)


@contextmanager
def _in_place_of_the_defaults(states: dict[str, Any], end: dict[str, Any]) -> Iterator[None]:
    def read() -> dict[str, Any]:
        return {name: own for name, own in read_streams(devices, with_python=True).items() if name in states}

    devices = devices_named(states)
    before = read()
    set_streams(states, devices)
    try:
        yield
        end |= read()
    finally:
        set_streams(before, devices)


@contextmanager
def _from_generators(states: dict[str, Any], end: dict[str, Any]) -> Iterator[None]:
    generators = {name: torch.Generator(name).set_state(own) for name, own in states.items() if has_generators(name)}
    _current.generators = generators
    with DrawingFrom(generators):
        yield
    end |= {name: generator.get_state() for name, generator in generators.items()}


def _another_thread_may_draw() -> bool:
    others = (thread for thread in threading.enumerate() if thread is not threading.current_thread())
    origins = ((vars(thread).get("_target") or type(thread)) for thread in others)
    return any(not f"{getattr(origin, '__module__', '')}.".startswith(_NEVER_DRAW) for origin in origins)


def _apart_from(states: dict[str, Any]) -> dict[str, Any]:
    """Another thread may draw from NumPy's and Python's while they are swapped, and must meet no number twice."""
    seed = zlib.crc32(codec.dumps(states))
    numpy = np.random.RandomState(getattr(np.random, states["numpy"]["bit_generator"])(seed)).get_state(legacy=False)
    return states | {"python": random.Random(seed).getstate(), "numpy": numpy}


def _outlasts_a_seeding(name: str, now: Mapping[str, Any]) -> bool:
    """NumPy's and Python's begin anew only if they were seeded too: a Mersenne twister is then at its last position."""
    if name == "numpy":
        return now[name]["state"].get("pos") != 624
    return now[name][1][-1] != 624 if name == "python" else name == "vmas"
