"""What each operator copies between the host and an accelerator, and when it makes the host wait.

The rules are CUDA's. Operators that are not listed copy and wait by calling one that is.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from torchrl_devicefix.devices.backends import CPU, assigns_numbers_from_host, is_accelerator


class Traffic(NamedTuple):
    uploads: int = 0
    downloads: int = 0
    waits: int = 0

    def plus(self, other: Traffic) -> Traffic:
        return Traffic(self.uploads + other.uploads, self.downloads + other.downloads, self.waits + other.waits)


NOTHING = Traffic()
WAIT = Traffic(waits=1)
_NUMBER_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}


def as_tensor(argument: Any) -> torch.Tensor:
    """The dispatcher hands a kernel written in Python the number itself where ATen had wrapped it in a tensor."""
    dtype = _NUMBER_DTYPES.get(type(argument))
    return argument if dtype is None else torch.scalar_tensor(argument, dtype=dtype, device=CPU)


def _transfer(source: torch.Tensor, target: torch.device, non_blocking: bool = False) -> Traffic:
    upload = source.is_cpu and is_accelerator(target)
    download = is_accelerator(source.device) and target.type == CPU.type
    if not source.numel() or not (upload or download):
        return NOTHING
    return Traffic(int(upload), int(download), int(not non_blocking))


def _copy(target: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> Traffic:
    return _transfer(source, target.device, non_blocking) if target.numel() else NOTHING


def _to_copy(
    source: torch.Tensor, *, device: torch.device | None = None, non_blocking: bool = False, **_: Any
) -> Traffic:
    return _transfer(source, device or source.device, non_blocking)


def _reads_back(tensor: torch.Tensor, *_: Any, **__: Any) -> Traffic:
    return WAIT if is_accelerator(tensor.device) and tensor.numel() else NOTHING


def _repeat_interleave(repeats: torch.Tensor, *, output_size: int | None = None) -> Traffic:
    return _reads_back(repeats) if output_size is None else NOTHING


def _is_mask(index: torch.Tensor) -> bool:
    return index.dtype in (torch.bool, torch.uint8)


def _index(tensor: torch.Tensor, indices: Sequence[torch.Tensor | None]) -> Traffic:
    """Indices are brought to the tensor, and the number of ones in a mask is read back."""
    total = NOTHING
    for index in indices:
        if index is not None:
            total = total.plus(_transfer(index, tensor.device)).plus(_reads_back(index) if _is_mask(index) else NOTHING)
    return total


def _index_put(
    tensor: torch.Tensor, indices: Sequence[torch.Tensor | None], values: torch.Tensor, *_: Any, **__: Any
) -> Traffic:
    given = [index for index in indices if index is not None]
    is_number = values.numel() == 1 and (values.is_cpu or not assigns_numbers_from_host(tensor.device))
    if len(given) == 1 and _is_mask(given[0]) and given[0].device == tensor.device and is_number:
        return NOTHING  # one number through one mask is a masked_fill_
    return _index(tensor, indices).plus(_transfer(values, tensor.device))


def _where(*operands: Any, **_: Any) -> Traffic:
    """A 0-dim host tensor is uploaded, where arithmetic would take it as a number."""
    tensors = [operand for operand in operands if isinstance(operand, torch.Tensor)]
    device = next((tensor.device for tensor in tensors if is_accelerator(tensor.device)), CPU)
    return functools.reduce(Traffic.plus, (_transfer(tensor, device) for tensor in tensors), NOTHING)


def _reads_last(*args: Any, **_: Any) -> Traffic:
    return _reads_back(args[-1]) if isinstance(args[-1], torch.Tensor) else NOTHING


def _histc(tensor: torch.Tensor, bins: int = 100, low: float = 0, high: float = 0) -> Traffic:
    return _reads_back(tensor) if low == high else NOTHING


#: By the name of the operator. Each rule takes the operator's arguments.
RULES: dict[str, Callable[..., Traffic]] = {
    "copy_": _copy,
    "_to_copy": _to_copy,
    "index.Tensor": _index,
    "_index_put_impl_": _index_put,
    "bernoulli_.Tensor": lambda tensor, probabilities, **_: _transfer(probabilities, tensor.device),
    "normal.Tensor_Tensor": lambda mean, std, **_: _reads_back(std),  # it checks the sign of std
    "normal.float_Tensor": lambda mean, std, **_: _reads_back(std),
    "repeat_interleave.Tensor": _repeat_interleave,
    "where.self": _where,
    "histc": _histc,
    "masked_fill_.Tensor": _reads_last,
    "index_fill_.int_Tensor": _reads_last,
    "fill_.Tensor": lambda tensor, value: _reads_last(value) if tensor.is_cpu else NOTHING,
    **dict.fromkeys(
        (
            "_linalg_eigh",
            "_linalg_svd",
            "_local_scalar_dense",
            "_unique",
            "_unique2",
            "bincount",
            "equal",
            "masked_select",
            "masked_select.out",
            "nonzero",
            "nonzero.out",
            "unique_consecutive",
            "unique_dim",
        ),
        _reads_back,
    ),
}
