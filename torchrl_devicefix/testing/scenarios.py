"""Choosing and seeding the scenarios of a contract check, and reporting those that fail."""

from __future__ import annotations

import random
import traceback
from collections.abc import Collection, Iterable
from pathlib import Path

import numpy as np
import torch

from torchrl_devicefix.devices.backends import CPU
from torchrl_devicefix.diagnostics.inventory import walk

_LINES_PER_SCENARIO = 6


def chosen(known: Collection[str], only: str | Iterable[str] | None, skip: str | Iterable[str]) -> list[str]:
    """Apply a check's ``only`` and ``skip`` to its scenarios, which are named ``group.thing``."""
    left_out = _expand(known, skip)
    names = [name for name in _expand(known, known if only is None else only) if name not in left_out]
    if not names:
        raise ValueError("only and skip leave no scenario to run.")
    return names


def seed(value: int, device: torch.device) -> None:
    """Seed Python, NumPy, the CPU and the device."""
    random.seed(value)
    np.random.seed(value)
    if device == CPU:  # torch.manual_seed takes a stack trace for each backend that has not started
        torch.default_generator.manual_seed(value)
    else:
        torch.manual_seed(value)


def tensors_off(device: torch.device, holder: object) -> dict[str, torch.Tensor]:
    """The likely causes of an error: each tensor elsewhere, by path, also inside lists and plain objects."""
    found = ((node.path, node.value) for node in walk([("", holder)]) if isinstance(node.value, torch.Tensor))
    return {path: tensor for path, tensor in found if tensor.device != device and not tensor.is_meta}


def describe(error: Exception) -> str:
    """The error, with the innermost line that is neither torch's nor the plugin's."""
    frames = traceback.extract_tb(error.__traceback__)
    libraries = {"torch", "tensordict", "torchrl_devicefix"}
    theirs = [frame for frame in frames if libraries.isdisjoint(Path(frame.filename).parts[-4:-1])] or frames
    message = " ".join(str(error).split())
    return f"{type(error).__name__} at {Path(theirs[-1].filename).name}:{theirs[-1].lineno}: {message[:300]}"


def report(name: str, problems: list[str]) -> str:
    lines = problems[:_LINES_PER_SCENARIO]
    if len(problems) > len(lines):
        lines.append(f"and {len(problems) - len(lines)} more")
    return "\n    ".join([f"{name}:", *lines])


def _expand(known: Collection[str], names: str | Iterable[str]) -> list[str]:
    wanted = [names] if isinstance(names, str) else list(names)
    groups = {name.partition(".")[0] for name in known}
    if unknown := [name for name in wanted if name not in known and name not in groups]:
        raise ValueError(f"There is no scenario named {unknown[0]!r}. The scenarios are {', '.join(known)}.")
    return [name for name in known if name in wanted or name.partition(".")[0] in wanted]
