"""The text of ``torchrl-devicefix status``, made to be pasted into a bug report."""

from __future__ import annotations

import importlib
import platform
from importlib import metadata

import torchrl_devicefix
from torchrl_devicefix.swap.catalogue import all_fixes

_DISTRIBUTIONS = ("torch", "torchrl", "tensordict", "dm_control", "mujoco", "gymnasium", "hydra-core", "ray")


def system_report() -> str:
    versions = {"torchrl_devicefix": torchrl_devicefix.__version__, "python": platform.python_version()}
    versions |= {name: _version(name) for name in _DISTRIBUTIONS}
    versions["platform"] = platform.platform()
    sections = {
        "Versions": [f"{name:<18} {version}" for name, version in versions.items()],
        "Devices": _devices(),
        "Fixes": _fixes(),
    }
    return "\n\n".join("\n  ".join([title, *lines]) for title, lines in sections.items())


def _version(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "not installed"


def _devices() -> list[str]:
    import torch

    lines = ["cpu"]
    if accelerator := torch.accelerator.current_accelerator(check_available=True):
        name_of = getattr(torch.get_device_module(accelerator), "get_device_name", lambda index: "")
        lines += [f"{accelerator.type}:{i} {name_of(i)}".rstrip() for i in range(torch.accelerator.device_count())]
    else:
        lines.append("no accelerator (`run --sim` provides a simulated one)")
    return lines


def _fixes() -> list[str]:
    # A fix is checked against upstream only once that is imported. Other libraries are left to their users.
    failures = {}
    for module in dict.fromkeys(fix.after for fix in all_fixes().values() if fix.after.startswith("torchrl")):
        try:
            importlib.import_module(module)
        except Exception as error:
            failures[module] = f"{module} cannot be imported: {' '.join(str(error).split())}"
    rows = torchrl_devicefix.status()
    width = max((len(row.name) for row in rows), default=0)
    lines = []
    for row in rows:
        lines.append(f"{row.name:<{width}}  {row.state:<10}  {row.reason}")
        if row.detail:
            lines.append(f"{'':<{width}}  {'':<10}  ({failures.get(all_fixes()[row.name].after, row.detail)})")
    return lines
