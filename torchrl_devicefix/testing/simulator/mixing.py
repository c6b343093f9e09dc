"""Which host tensors an operator accepts beside device tensors. The rules are CUDA's.

PyTorch generates a check that all of an operator's tensors are on one device, unless ``native_functions.yaml``
says ``device_check: NoCheck``. Most of those use TensorIterator, which lets a 0-dim CPU tensor in as a number.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from torchrl_devicefix.testing.simulator.generator import check_generator
from torchrl_devicefix.testing.simulator.memory import DEVICE, device_named, on_device

#: Operators, without their overload and underscores, that take a 0-dim CPU tensor for an input.
TAKE_HOST_SCALARS = frozenset(
    """
    add sub rsub mul div floor_divide remainder fmod pow addcdiv addcmul lerp atan2 hypot copysign heaviside xlogy
    maximum minimum fmax fmin eq ne lt le gt ge where logical_and logical_or logical_xor
    bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift lshift rshift ilshift irshift
    fill masked_fill index_fill bernoulli binomial mse_loss smooth_l1_loss binary_cross_entropy
    fused_adam fused_adamw fused_adagrad fused_sgd special_xlog1py special_zeta
    special_chebyshev_polynomial_t special_chebyshev_polynomial_u special_chebyshev_polynomial_v
    special_chebyshev_polynomial_w special_shifted_chebyshev_polynomial_t special_shifted_chebyshev_polynomial_u
    special_shifted_chebyshev_polynomial_v special_shifted_chebyshev_polynomial_w special_hermite_polynomial_h
    special_hermite_polynomial_he special_laguerre_polynomial_l special_legendre_polynomial_p
    """.split()  # noqa: SIM905
)
_NEVER_SCALARS = ("mask", "index")
# Arguments of any shape that CUDA's kernel copies over, or fills from the device.
_MAY_BE_ON_HOST = (
    ("index", "indices"),
    ("bernoulli", "p"),
    ("fill", "self"),
    ("nested_from_padded", "cpu_nested_shape_example"),
)


class MixingRule:
    """The check for one operator."""

    def __init__(self, op: torch._ops.OpOverload) -> None:
        self._op = op
        self._name = op.overloadpacket.__name__.strip("_")
        self._arguments = [argument.name for argument in op._schema.arguments]
        #: The names of the arguments that the operator writes to.
        self.written = {argument.name for argument in op._schema.arguments if argument.is_write}

    def named(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[tuple[str, Any]]:
        """Every argument with its name, and lists item by item."""
        for name, value in (*zip(self._arguments, args, strict=False), *kwargs.items()):
            if isinstance(value, list | tuple):
                for item in value:
                    yield name, item
            else:
                yield name, value

    def device_of(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.device:
        """The simulated device that a call runs on."""
        if args and on_device(args[0]) and kwargs.get("device") is None:
            return args[0].device
        tensors = (value.device for _, value in self.named(args, kwargs) if on_device(value))
        return device_named(kwargs.get("device")) or next(tensors, DEVICE)

    def check(self, device: torch.device, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        __tracebackhide__ = True
        if self._name == "index" and not on_device(args[0]):
            raise RuntimeError(
                f"indices should be either on cpu or on the same device as the indexed tensor ({args[0].device})"
            )
        if self._name == "index_put_impl":  # its indices, and a 0-dim value, are moved in either direction
            if isinstance(args[2], torch.Tensor) and args[2].ndim and args[2].device != args[0].device:
                raise self._mixed(device, "values", args[2] if on_device(args[0]) else args[0])
            return
        for name, value in self.named(args, kwargs):
            if isinstance(value, torch.Tensor):
                if value.device != device and not self._accepts(name, value):
                    raise self._mixed(device, name, value)
            elif name == "generator" and value is not None:
                check_generator(value, device)

    def _accepts(self, name: str, tensor: torch.Tensor) -> bool:
        if not tensor.is_cpu:
            return False
        if (self._name, name) in _MAY_BE_ON_HOST:
            return True
        is_input = name not in self.written and name not in _NEVER_SCALARS
        return tensor.ndim == 0 and is_input and self._name in TAKE_HOST_SCALARS

    def _mixed(self, device: torch.device, name: str, stray: torch.Tensor) -> RuntimeError:
        return RuntimeError(
            f"Expected all tensors to be on the same device, but found at least two devices, {device} and "
            f"{stray.device}! (when checking argument {name} of {self._op})"
        )
