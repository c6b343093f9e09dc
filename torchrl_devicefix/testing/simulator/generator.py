"""Generators on the simulated devices. A backend written in Python cannot supply one, so a class takes the name."""

from __future__ import annotations

import secrets
import struct
import weakref
from collections.abc import Callable
from typing import Any

import torch

from torchrl_devicefix.testing.simulator.memory import DEVICE, is_simulated

_Stock = torch._C.Generator
_STATE = struct.Struct("<QQ")
# By the address of the C++ object, since a kernel is handed another Python object for it.
_simulated: weakref.WeakValueDictionary[int, Generator] = weakref.WeakValueDictionary()
#: For each type of device that is posed as, what makes its generators.
makers: dict[str, Callable[[torch.device], Generator]] = {}


def own_generator(generator: Any) -> Any:
    """The object that the user made, given the one that a kernel is handed."""
    return _simulated.get(generator._cdata, generator)


def check_generator(generator: Any, device: torch.device) -> None:
    if (found := own_generator(generator).device.type) != device.type:
        raise RuntimeError(f"Expected a '{device.type}' device type for generator but found '{found}'")


class _CoversStock(type(_Stock)):  # type: ignore[misc]
    """Keeps ``isinstance(x, torch.Generator)`` true for the generators of other devices."""

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, _Stock) if cls is Generator else type.__instancecheck__(cls, instance)


class Generator(_Stock, metaclass=_CoversStock):
    """A CPU generator that says it is on the simulated device. Any other device gets PyTorch's own class."""

    def __new__(cls, device: Any = "cpu") -> Any:
        __tracebackhide__ = True
        if cls is not Generator:  # a user's subclass
            return _Stock.__new__(cls, device)  # type: ignore[call-arg]
        if makers and device is not None and (make := makers.get(torch.device(device).type)):
            return make(torch.device(device))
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


# Pickles then name ``torch.Generator``, and load where the simulator is not.
Generator.__module__ = "torch"


class CountingGenerator(Generator):
    """A stream that is a seed and an offset, as CUDA's are, so that its state loads on a GPU. Its numbers differ."""

    _device: torch.device
    _seed: int
    _offset: int

    def __new__(cls, device: torch.device) -> Any:
        generator: Any = _Stock.__new__(cls)
        generator._device, generator._seed, generator._offset = device, _Stock().initial_seed(), 0
        _simulated[generator._cdata] = generator
        return generator

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self._device

    def for_one_kernel(self) -> torch.Generator:
        """A host generator that no other offset of this seed gives. The host's takes only 32 bits of a seed."""
        start = (self._seed + 1) * 0x9E3779B97F4A7C15 % 2**64 >> 32
        self._offset += 4
        return _Stock().manual_seed((start + self._offset // 4 * 0x85EBCA6B) % 2**32)

    def manual_seed(self, seed: int) -> Any:
        __tracebackhide__ = True
        self._seed, self._offset = _Stock().manual_seed(seed).initial_seed(), 0
        return self

    def seed(self) -> int:
        return self.manual_seed(secrets.randbits(53)).initial_seed()

    def initial_seed(self) -> int:
        return self._seed

    def get_offset(self) -> int:
        return self._offset

    def set_offset(self, offset: int) -> Any:
        if offset % 4:
            raise RuntimeError("offset must be a multiple of 4")
        self._offset = offset
        return self

    def get_state(self) -> torch.Tensor:
        return torch.tensor(list(_STATE.pack(self._seed, self._offset)), dtype=torch.uint8, device="cpu")

    def set_state(self, new_state: torch.Tensor) -> Any:
        if not isinstance(new_state, torch.Tensor) or not new_state.is_cpu or new_state.dtype != torch.uint8:
            raise TypeError("RNG state must be a torch.ByteTensor")
        if new_state.numel() != _STATE.size:
            raise RuntimeError("RNG state is wrong size")
        self._seed, self._offset = _STATE.unpack(bytes(new_state.tolist()))
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Generator, (self._device,), (self._seed, self._offset, self.get_state())

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.set_state(state[-1])
