"""What an area package needs to declare a fix. ``CONTRIBUTING.md`` explains the mechanism."""

from torchrl_devicefix.swap.catalogue import Fix
from torchrl_devicefix.swap.gate import StandIn
from torchrl_devicefix.swap.overrides import Upstream, adds, fix, fix_function, shared

__all__ = ["Fix", "StandIn", "Upstream", "adds", "fix", "fix_function", "shared"]
