"""Several tensors to another device in one copy. A small copy costs its latency, whatever its size."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence

import torch

from torchrl_devicefix.devices.backends import is_accelerator, keeps_upload_sources

# Above this, the two extra passes over the data cost more than a copy's latency.
_LARGEST_PACKED_BYTES = 1 << 20


def upload_packed(tensors: Sequence[torch.Tensor], device: torch.device) -> list[torch.Tensor]:
    """Do ``[tensor.to(device) for tensor in tensors]`` for host tensors, which can be reused at once."""
    non_blocking = keeps_upload_sources(device)  # nobody else holds the pack
    moved = (
        send_packed(tensors, lambda pack: pack.to(device, non_blocking=non_blocking)) if is_accelerator(device) else {}
    )
    return [moved[index] if index in moved else tensor.to(device) for index, tensor in enumerate(tensors)]


def send_packed(
    tensors: Sequence[torch.Tensor], send: Callable[[torch.Tensor], torch.Tensor]
) -> dict[int, torch.Tensor]:
    """Pass the small ones of these tensors, all on one device, through one call of ``send``. Return them by index.

    Each result has a storage of its own. Views of one buffer would share a version counter, ``torch.save`` refuses
    them when their dtypes differ, and a matrix product rounds differently on one that starts at an odd address.
    """
    groups: defaultdict[torch.dtype, list[int]] = defaultdict(list)
    for index, tensor in enumerate(tensors):
        if _is_packable(tensor):
            groups[tensor.dtype].append(index)
    if sum(map(len, groups.values())) < 2:
        return {}
    # Widest first, so that every group starts at a multiple of its item size.
    dtypes = sorted(groups, key=lambda dtype: -dtype.itemsize)
    rows = [torch.cat([tensors[index].reshape(-1) for index in groups[dtype]]).view(torch.uint8) for dtype in dtypes]
    arrived = send(torch.cat(rows) if len(rows) > 1 else rows[0])
    moved = {}
    for dtype, row in zip(dtypes, arrived.split_with_sizes([len(row) for row in rows]), strict=True):
        sizes = [tensors[index].numel() for index in groups[dtype]]
        flats = torch.ops.aten.split_with_sizes_copy.default(row.view(dtype), sizes)
        for index, flat in zip(groups[dtype], flats, strict=True):
            shape = tensors[index].shape
            moved[index] = flat if len(shape) == 1 else flat.view(shape)
    return moved


def _is_packable(tensor: torch.Tensor) -> bool:
    return (
        type(tensor) is torch.Tensor
        and tensor.layout is torch.strided
        and not (tensor.requires_grad or tensor.is_nested or tensor.is_quantized)
        and 0 < tensor.nbytes <= _LARGEST_PACKED_BYTES
        and _is_row_major(tensor)
    )


def _is_row_major(tensor: torch.Tensor) -> bool:
    """Whether ``to`` would give the strides that a pack does. Kernels, and so rounding, depend on them."""
    strides = tensor.stride()
    return len(strides) < 2 or strides == torch.empty(tensor.shape, device="meta").stride()
