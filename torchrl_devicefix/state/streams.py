"""The keeper of the process's random streams: saving them, setting them, and keeping them as they were."""

from __future__ import annotations

import contextlib
import functools
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch

from torchrl_devicefix.devices.backends import devices_named, is_accelerator, start, started_devices
from torchrl_devicefix.state import codec
from torchrl_devicefix.state.classes import imported

Devices = Iterable[torch.device | None]
_whole_run: ContextVar[bool] = ContextVar("whole_run", default=False)


class _Script:
    """How often it has been seen to seed torch, to set torch's stream, and to load all streams from a checkpoint."""

    seedings = settings = restores = 0
    after_seeding: torch.Tensor | None = None


def read_streams(devices: Devices, with_python: bool = False) -> dict[str, Any]:
    """torch's default generators on the CPU and on ``devices``, and on request those of Python and NumPy."""
    states: dict[str, Any] = {"cpu": torch.get_rng_state()}
    for device in filter(is_accelerator, devices):
        if hasattr(backend := torch.get_device_module(device), "get_rng_state"):
            states[str(device)] = backend.get_rng_state(device).cpu()
    if with_python:
        states |= {"python": random.getstate(), "numpy": np.random.get_state(legacy=False)}
        if (of_vmas := _stream_of_vmas()) is not None:
            states["vmas"] = tuple(of_vmas)
    return states


def set_streams(states: Mapping[str, Any], devices: Devices) -> None:
    """Undo ``read_streams``. The stream of a device that is not among ``devices`` is left out."""
    for device in filter(is_accelerator, devices):
        if device is not None and str(device) in states:
            start(device.type)
            torch.get_device_module(device).set_rng_state(states[str(device)].cpu(), device)
    if "cpu" in states:
        torch.default_generator.set_state(states["cpu"].cpu())  # not by the function that note_setting watches
    if "python" in states:
        random.setstate(states["python"])
    if "numpy" in states:
        np.random.set_state(states["numpy"])
    if "vmas" in states and (of_vmas := _stream_of_vmas()) is not None:
        of_vmas[:] = states["vmas"]


def _stream_of_vmas() -> list[Any] | None:
    """All its envs in a process draw from this one set of states."""
    return imported("vmas.simulator.environment.environment", "Environment.vmas_random_state")


def generators_of(module: object) -> dict[str, torch.Generator]:
    """Those of ``ProbabilisticActor(generator=...)`` and the like. A state fits only its own type of device."""
    return {
        f"{value.device.type}:{path}.{name}": value
        for path, part in (module.named_modules() if isinstance(module, torch.nn.Module) else ())
        for name, value in vars(part).items()
        if isinstance(value, torch.Generator)
    }


def bookmark(devices: Devices = ()) -> Callable[[], None]:
    """A function that puts the streams back."""
    devices = {*devices, *started_devices()}
    return functools.partial(set_streams, read_streams(devices, with_python=True), devices)


@contextlib.contextmanager
def thread_count_kept() -> Iterator[None]:
    """Starting or closing a ParallelEnv changes it, and with it the speed and the rounding of training."""
    threads = torch.get_num_threads()
    try:
        yield
    finally:
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)


@contextlib.contextmanager
def process_state_kept(*devices: torch.device | None) -> Iterator[None]:
    """Put back the random streams, and torch's thread count."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(thread_count_kept())
        stack.callback(bookmark(devices))
        yield


@contextlib.contextmanager
def loading_a_whole_run() -> Iterator[None]:
    """The script asks for all of a saved run, so the process's streams are part of what it asks for."""
    token = _whole_run.set(True)
    try:
        yield
    finally:
        _whole_run.reset(token)


def belong_to_this_load(states: Mapping[str, Any]) -> bool:
    """Whether to set them at once. A script that has chosen another seed wants other numbers from it."""
    saved_seed = torch.Generator().set_state(states["cpu"].cpu()).initial_seed()
    return _whole_run.get() and (not _Script.seedings or saved_seed == torch.initial_seed())


def note_seeding(upstream: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    generator = upstream(*args, **kwargs)
    _Script.seedings += 1
    _Script.after_seeding = torch.get_rng_state()
    return generator


def note_setting(upstream: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    upstream(*args, **kwargs)
    _Script.settings += 1


def note_restore() -> None:
    """The script has set the streams from a checkpoint, which overrules any that were deferred."""
    _Script.restores += 1


def deferred(states: Mapping[str, Any]) -> dict[str, Any]:
    """Streams that are to be set later, except those that the script has put there by itself."""
    now = read_streams(set(devices_named(states)) & set(started_devices()), with_python=True)
    due = {name: state for name, state in states.items() if name not in now or not _is_same(state, now[name])}
    return {"due": due, "at_load": now, "seen": (_Script.seedings, _Script.settings, _Script.restores)}


def still_due(pending: Mapping[str, Any] | None) -> tuple[Mapping[str, Any], list[str]]:
    """The deferred streams that are still to be set, and the names of those that the script has used meanwhile.

    Seeding NumPy's or Python's cannot be told from drawing, so one that has been used stays the script's.
    """
    if pending is None:
        return {}, []
    at_load, (seedings, settings, restores) = pending["at_load"], pending["seen"]
    now = read_streams(devices_named(at_load), with_python=True)
    used = [name for name in at_load if name in now and not _is_same(now[name], at_load[name])]
    # A stream that was set and then put back, as by fork_rng, is where it was.
    was_seeded = seedings != _Script.seedings and ("cpu" in used or _is_same(now["cpu"], _Script.after_seeding))
    if was_seeded or (settings != _Script.settings and "cpu" in used) or restores != _Script.restores:
        return {}, []
    left = {"python", "numpy"}.intersection(used)
    due = {name: state for name, state in pending["due"].items() if name not in left}
    return due, [name for name in used if name in pending["due"]]


def _is_same(one: Any, other: Any) -> bool:
    return codec.dumps(one) == codec.dumps(other)
