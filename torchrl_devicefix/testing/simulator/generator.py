"""``torch.Generator("sim")``. A backend written in Python cannot supply one, so this class takes over the name."""

from __future__ import annotations

from typing import Any

import torch

from torchrl_devicefix.testing.simulator.memory import DEVICE, is_simulated

_Stock = torch._C.Generator


class _CoversStock(type(_Stock)):  # type: ignore[misc]
    """Keeps ``isinstance(x, torch.Generator)`` true for the generators of other devices."""

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, _Stock) if cls is Generator else type.__instancecheck__(cls, instance)


class Generator(_Stock, metaclass=_CoversStock):
    """A CPU generator that says it is on the simulated device. Any other device gets PyTorch's own class."""

    def __new__(cls, device: Any = "cpu") -> Any:
        if cls is not Generator:  # a user's subclass
            return _Stock.__new__(cls, device)  # type: ignore[call-arg]
        return _Stock.__new__(cls) if is_simulated(device) else _Stock(device)

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return DEVICE if type(self) is Generator else super().device

    def clone_state(self) -> Any:
        return Generator(self.device).set_state(self.get_state())

    def __reduce__(self) -> tuple[Any, ...]:
        stock_class, _, state = super().__reduce__()
        return Generator if type(self) is Generator else stock_class, (self.device,), state
