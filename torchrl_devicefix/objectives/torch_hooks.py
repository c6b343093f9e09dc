"""One of torch's global hooks, registered for as long as its fix is switched on."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch.utils.hooks import RemovableHandle

from torchrl_devicefix.swap import Fix
from torchrl_devicefix.swap.overrides import Override, overrides_of


class GlobalHook(Override):
    """``hook``, for the function of ``module`` that is named ``register``."""

    def __init__(self, fix: Fix, module: ModuleType, register: str, hook: Callable[..., Any]) -> None:
        super().__init__(module, register, hook)
        self._handle: RemovableHandle | None = None
        overrides_of[fix.name].append(self)

    def register(self) -> None:
        """A drop-in class calls this for itself, since the swap may be off."""
        if self._handle is None:
            self._handle = getattr(self.target, self.name)(self.body)

    def switch(self, live: bool) -> None:
        if live:
            self.register()
        elif self.live and self._handle is not None:
            self._handle.remove()
            self._handle = None
        self.live = live
