"""Several host tensors to a device in one copy. A small copy costs its latency, whatever its size."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import torch

from torchrl_devicefix.placement.devices import is_accelerator

# Above this, the two extra passes over the data cost more than a copy's latency.
_LARGEST_PACKED_BYTES = 1 << 20


def upload_packed(tensors: Sequence[torch.Tensor], device: torch.device) -> list[torch.Tensor]:
    """Do ``[tensor.to(device) for tensor in tensors]`` with one copy for all the small host tensors.

    The sources can be reused at once. Each result has a storage of its own: views of one
    buffer would share a version counter, and ``torch.save`` refuses them when their dtypes differ.
    """
    groups: defaultdict[torch.dtype, list[int]] = defaultdict(list)
    if is_accelerator(device):
        for index, tensor in enumerate(tensors):
            if _is_packable(tensor):
                groups[tensor.dtype].append(index)
    moved: dict[int, torch.Tensor] = {}
    if sum(map(len, groups.values())) > 1:
        # Widest first, so that every group starts at a multiple of its item size.
        dtypes = sorted(groups, key=lambda dtype: -dtype.itemsize)
        rows = [torch.cat([tensors[index].reshape(-1) for index in groups[dtype]]) for dtype in dtypes]
        # Nobody else holds the host buffer, so the copy needs no wait, except on MPS, which lets it be freed early.
        buffer = torch.cat([row.view(torch.uint8) for row in rows]).to(device, non_blocking=device.type != "mps")
        for dtype, chunk in zip(dtypes, buffer.split([row.nbytes for row in rows]), strict=True):
            sizes = [tensors[index].numel() for index in groups[dtype]]
            flats = torch.ops.aten.split_with_sizes_copy.default(chunk.view(dtype), sizes)
            for index, flat in zip(groups[dtype], flats, strict=True):
                shape = tensors[index].shape
                moved[index] = flat if len(shape) == 1 else flat.view(shape)
    return [moved[index] if index in moved else tensor.to(device) for index, tensor in enumerate(tensors)]


def _is_packable(tensor: torch.Tensor) -> bool:
    return (
        type(tensor) is torch.Tensor
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.requires_grad or tensor.is_nested or tensor.is_quantized)
        and 0 < tensor.nbytes <= _LARGEST_PACKED_BYTES
    )
