"""Subclasses that were defined before the plugin was imported."""

from __future__ import annotations

from torchrl_devicefix.swap.catalogue import PACKAGE, Fix
from torchrl_devicefix.swap.overrides import overrides_of


def inherit_forward(fix: Fix) -> None:
    """Let a fix of ``forward`` reach existing subclasses, to each of which torchrl's metaclass gave a copy of it."""
    for override in overrides_of[fix.name]:
        if override.name == "forward" and isinstance(override.target, type):
            _drop_copies(override.target)


def _drop_copies(loss: type) -> None:
    subclass: type
    for subclass in loss.__subclasses__():
        if subclass.__module__.partition(".")[0] == PACKAGE or "forward" not in vars(subclass):
            continue
        _drop_copies(subclass)  # children first: a copy is recognised by the parent's entry that it wraps
        inherited = next(vars(base)["forward"] for base in subclass.__mro__[1:] if "forward" in vars(base))
        if getattr(vars(subclass)["forward"], "__wrapped__", None) is inherited:
            delattr(subclass, "forward")
