"""A load that fails leaves every transform as it was."""

from __future__ import annotations

from typing import Any

import torchrl.envs

from torchrl_devicefix.state.stateful import guard_module
from torchrl_devicefix.state.transaction import transaction
from torchrl_devicefix.swap import Fix, Upstream, fix

FIX = Fix(
    "transforms.failed_load",
    "A load that fails leaves some transforms loaded and others not.",
    remedy="It changes nothing.",
)


class Transform(torchrl.envs.Transform):
    """``torchrl.envs.Transform`` whose ``load_state_dict`` loads everything or nothing."""

    @fix(FIX)
    def load_state_dict(self, upstream: Upstream, *args: Any, **kwargs: Any) -> Any:
        with transaction():
            guard_module(self)
            return upstream(*args, **kwargs)
