"""The keeper of the process's random streams: saving them, setting them, and keeping them as they were."""

from __future__ import annotations

import contextlib
import functools
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from torchrl_devicefix.devices.backends import devices_named, is_accelerator, start, started_devices
from torchrl_devicefix.state import codec
from torchrl_devicefix.state.classes import imported

Devices = Iterable[torch.device | None]
# How far a script is taken to draw between seeding and collecting.
_HORIZON = 1 << 22
# Stands for the streams as the script last set them from a checkpoint.
_restores = 0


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
        torch.set_rng_state(states["cpu"].cpu())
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


def deferred(states: Mapping[str, Any]) -> dict[str, Any]:
    """Streams that are to be set later, except those that the script has put there by itself."""
    now = read_streams(set(devices_named(states)) & set(started_devices()), with_python=True)
    due = {name: state for name, state in states.items() if name not in now or not _is_same(state, now[name])}
    return {"states": states, "due": due, "at_load": now, "restores": _restores}


def note_restore() -> None:
    """The script has set the streams from a checkpoint, which overrules any that were deferred."""
    global _restores
    _restores += 1


def still_due(pending: Mapping[str, Any] | None) -> Mapping[str, Any]:
    """Those of the deferred streams that the script has not seeded or set since. It may have drawn from torch's."""
    if pending is None or pending["restores"] != _restores:
        return {}
    now, at_load = read_streams((), with_python=True), pending["at_load"]
    if _was_set_since(at_load["cpu"], now["cpu"], pending["states"]["cpu"]):
        return {}
    used = [name for name in ("python", "numpy") if not _is_same(now[name], at_load[name])]
    return {name: state for name, state in pending["due"].items() if name not in used}


def _is_same(one: Any, other: Any) -> bool:
    return codec.dumps(one) == codec.dumps(other)


def _was_set_since(at_load: torch.Tensor, now: torch.Tensor, saved: torch.Tensor) -> bool:
    if torch.equal(now, at_load):
        return False
    if _generator_at(at_load).initial_seed() != torch.initial_seed():
        return True
    # Seeding again with the same seed leaves no mark, so the nearest point that the stream can have come from decides.
    seeded = torch.Generator().manual_seed(torch.initial_seed()).get_state()
    since_load, *others = (_draws_between(start, now) for start in (at_load, seeded, saved))
    return since_load > min(others)


def _generator_at(state: torch.Tensor) -> torch.Generator:
    return torch.Generator().set_state(state)


def _draws_between(start: torch.Tensor, end: torch.Tensor) -> int:
    ahead, mark = (
        torch.empty(count, dtype=torch.int32, device="cpu").random_(generator=_generator_at(state)).numpy().tobytes()
        for state, count in ((start, _HORIZON), (end, 4))
    )
    position = ahead.find(mark)
    return _HORIZON if position < 0 else position // 4
