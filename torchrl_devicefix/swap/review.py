"""Compares the installed upstream with the one that the fixes were reviewed against."""

from __future__ import annotations

import functools
import hashlib
import inspect
import json
import linecache
import sys
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from torchrl_devicefix.swap.catalogue import Fix
from torchrl_devicefix.swap.gate import stand_ins_of
from torchrl_devicefix.swap.overrides import (
    ABSENT,
    Addition,
    function_of,
    overrides_of,
    own_stock_attribute,
    stock_attribute,
)

TESTED_SERIES = "0.15"
FINGERPRINTS = Path(__file__).with_name("fingerprints")
_STARS: dict[object, str] = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}


class Fingerprint(NamedTuple):
    parameters: str
    inherited: bool
    digest: str


def label(target: type | ModuleType, name: str) -> str:
    holder = f"{target.__module__}.{target.__qualname__}" if isinstance(target, type) else target.__name__
    return f"{holder}.{name}"


def fingerprint(target: type | ModuleType, name: str) -> Fingerprint | None:
    """Describe the installed upstream attribute, or return ``None`` if there is none."""
    entry = stock_attribute(target, name)
    if entry is ABSENT:
        return None
    function = function_of(entry)
    return Fingerprint(_parameters(function), own_stock_attribute(target, name) is ABSENT, _digest(function))


@functools.cache
def reviewed() -> dict[str, Fingerprint]:
    files = sorted(FINGERPRINTS.glob("*.json"))
    return {key: Fingerprint(**row) for file in files for key, row in json.loads(file.read_text()).items()}


def untested_version(fix: Fix) -> str | None:
    """Say so if the fix is for torchrl and the imported torchrl is of another series."""
    if fix.after.partition(".")[0] != "torchrl":
        return None
    version = str(getattr(sys.modules.get("torchrl"), "__version__", None))
    if version.split(".")[:2] == TESTED_SERIES.split("."):
        return None
    return f"torchrl {version} is untested; the fixes are written for {TESTED_SERIES}.x"


def mismatch(fix: Fix) -> str | None:
    """Say why the overrides of a fix do not fit the installed upstream, if they do not."""
    for override in overrides_of[fix.name]:
        target, name = override.target, override.name
        key, entry = label(target, name), stock_attribute(target, name)
        if isinstance(override, Addition):
            if entry is not ABSENT:
                return f"{key} now exists upstream"
            continue
        before = reviewed().get(key)
        if entry is ABSENT or (before and not before.inherited and own_stock_attribute(target, name) is ABSENT):
            return f"{key} is missing"
        if before and (now := _parameters(function_of(entry))) != before.parameters:
            return f"{key} has the signature ({now}) instead of ({before.parameters})"
    for stand_in in stand_ins_of[fix.name]:
        for name in () if stand_in.is_reviewed else stand_in.names:
            key, installed = label(stand_in.target, name), fingerprint(stand_in.target, name)
            if installed is None or installed != reviewed().get(key, installed):
                return stepped_aside(key)
    return None


def is_reviewed(target: type | ModuleType, holder: type | ModuleType, name: str) -> bool:
    """For a ``StandIn``: whether the holder's attribute has the source that the target's had at the review."""
    try:
        before, now = reviewed().get(label(target, name)), fingerprint(holder, name)
    except TypeError:  # a patch that is no function
        return False
    return before is not None and now is not None and now.digest == before.digest


def stepped_aside(key: str) -> str:
    return f"the fast path steps aside, because {key} is not the reviewed one"


@functools.cache
def _parameters(function: Any) -> str:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return "?"
    return ", ".join(_STARS.get(p.kind, "") + p.name + ("=" if p.kind is p.KEYWORD_ONLY else "") for p in parameters)


@functools.cache
def _digest(function: Any) -> str:
    """Hash the source of a function and of its decorators, without comments and blank lines."""
    lines: list[str] = []
    layer = function
    while layer is not None:
        # torch, the standard library and tensordict's decorators on torchrl come in many versions, all unreviewed.
        package = _package_of(layer)
        is_foreign = package == "torch" or (package == "tensordict" and package != _package_of(inspect.unwrap(layer)))
        if not hasattr(layer, "__code__"):
            lines.append(type(layer).__name__)
        elif not is_foreign and package not in sys.stdlib_module_names:
            source = linecache.getlines(layer.__code__.co_filename)[layer.__code__.co_firstlineno - 1 :]
            lines += inspect.getblock(source) if source else ["no source"]
        layer = getattr(layer, "__wrapped__", None)
    code = [line.rstrip() for line in lines if line.strip() and not line.lstrip().startswith("#")]
    return hashlib.sha256("\n".join(code).encode()).hexdigest()[:16]


def _package_of(function: Any) -> str:
    return getattr(function, "__globals__", {}).get("__name__", "").partition(".")[0]
