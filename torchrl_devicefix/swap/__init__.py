"""What an area package needs to declare a fix. ``CONTRIBUTING.md`` explains the mechanism."""

from torchrl_devicefix.swap.catalogue import Fix
from torchrl_devicefix.swap.effects import changed_results, is_unmarked
from torchrl_devicefix.swap.forks import after_fork
from torchrl_devicefix.swap.gate import StandIn
from torchrl_devicefix.swap.overrides import Upstream, adds, fix, fix_function, shared

__all__ = [
    "Fix",
    "StandIn",
    "Upstream",
    "adds",
    "after_fork",
    "changed_results",
    "fix",
    "fix_function",
    "is_unmarked",
    "shared",
]
