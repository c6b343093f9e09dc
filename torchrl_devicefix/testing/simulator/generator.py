"""``torch.Generator("sim")``. A backend written in Python cannot supply one, so this class takes over the name."""

from __future__ import annotations

import weakref
from typing import Any

import torch

from torchrl_devicefix.testing.simulator.memory import DEVICE, is_simulated

_Stock = torch._C.Generator
# By the address of the C++ object, since a kernel is handed another Python object for it.
_simulated: weakref.WeakValueDictionary[int, Generator] = weakref.WeakValueDictionary()


def device_of_generator(generator: Any) -> torch.device:
    return DEVICE if generator._cdata in _simulated else generator.device


class _CoversStock(type(_Stock)):  # type: ignore[misc]
    """Keeps ``isinstance(x, torch.Generator)`` true for the generators of other devices."""

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, _Stock) if cls is Generator else type.__instancecheck__(cls, instance)


class Generator(_Stock, metaclass=_CoversStock):
    """A CPU generator that says it is on the simulated device. Any other device gets PyTorch's own class."""

    def __new__(cls, device: Any = "cpu") -> Any:
        if cls is not Generator:  # a user's subclass
            return _Stock.__new__(cls, device)  # type: ignore[call-arg]
        if not is_simulated(device):
            return _Stock(device)
        generator: Any = _Stock.__new__(cls)
        _simulated[generator._cdata] = generator
        return generator

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return DEVICE if type(self) is Generator else super().device

    def clone_state(self) -> Any:
        return Generator(self.device).set_state(self.get_state())

    def __reduce__(self) -> tuple[Any, ...]:
        stock_class, _, state = super().__reduce__()
        return Generator if type(self) is Generator else stock_class, (self.device,), state
