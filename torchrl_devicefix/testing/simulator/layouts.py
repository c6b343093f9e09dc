"""Sparse and nested tensors on the device. Each is a shell around dense tensors, which cross as any others do."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

aten = torch.ops.aten
_Keys, _Key = torch._C.DispatchKeySet, torch._C.DispatchKey
_COO, _COMPRESSED, _DENSE = _Keys(_Key.SparseCPU), _Keys(_Key.SparseCsrCPU), _Keys(_Key.CPU)

#: By the prefix of the dispatch key, the operators whose CPU kernel touches only the shell, or calls other operators.
SHELL_ONLY = {
    "Sparse": """
        _indices _values indices values sparse_dim dense_dim _dimI _dimV _nnz is_coalesced _coalesced_ sparse_resize_
        sparse_resize_and_clear_ resize_as_sparse_ copy_sparse_to_sparse_ copy_
    """,
    "SparseCsr": """
        crow_indices col_indices ccol_indices row_indices values sparse_dim dense_dim _nnz resize_ resize_as_sparse_
        copy_
    """,
    "NestedTensor": """
        _nested_tensor_size _nested_tensor_strides _nested_tensor_storage_offsets values detach alias view select.int
        transpose.int unsqueeze squeeze squeeze.dim unbind.int chunk split_with_sizes narrow is_same_size
    """,
}


def is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested


def rebuilt(tensor: torch.Tensor, cross: Callable[[torch.Tensor], torch.Tensor], device: torch.device) -> torch.Tensor:
    """A shell like that of ``tensor`` on ``device``, around what ``cross`` makes of each dense part."""
    with torch._C._AutoDispatchBelowADInplaceOrView(), torch.sparse.check_sparse_tensor_invariants(False):
        if tensor.is_nested:
            shape = (tensor._nested_tensor_size(), tensor._nested_tensor_strides())
            offsets = tensor._nested_tensor_storage_offsets()
            return aten._nested_view_from_buffer.default.redispatch(_DENSE, cross(tensor.values()), *shape, offsets)
        options: dict[str, Any] = {"dtype": tensor.dtype, "layout": tensor.layout, "device": device}
        if tensor.is_sparse:
            sizes = (tensor.sparse_dim(), tensor.dense_dim(), tensor.shape)
            make = aten._sparse_coo_tensor_with_dims_and_tensors.default.redispatch
            parts = cross(tensor._indices()), cross(tensor._values())
            return make(_COO, *sizes, *parts, **options, is_coalesced=tensor.is_coalesced())
        by_rows = tensor.layout in (torch.sparse_csr, torch.sparse_bsr)
        indices = (
            (tensor.crow_indices(), tensor.col_indices()) if by_rows else (tensor.ccol_indices(), tensor.row_indices())
        )
        return aten._sparse_compressed_tensor_unsafe(*map(cross, (*indices, tensor.values())), tensor.shape, **options)


def overwrite(tensor: torch.Tensor, source: torch.Tensor) -> None:
    """Give a sparse tensor the size and the entries of another on its device."""
    with torch._C._AutoDispatchBelowADInplaceOrView():
        if tensor.is_sparse:
            tensor.sparse_resize_and_clear_(source.shape, source.sparse_dim(), source.dense_dim())
            aten.copy_sparse_to_sparse_.default.redispatch(_COO, tensor, source)
        else:
            aten.resize_as_sparse_.default.redispatch(_COMPRESSED, tensor, source)
            aten.copy_.default.redispatch(_COMPRESSED, tensor, source)
