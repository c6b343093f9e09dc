"""What the CPU's kernels take and CUDA's do not."""

from __future__ import annotations

from typing import Any

import torch

_WHOLE = {torch.uint8: "Byte", torch.int8: "Char", torch.int16: "Short", torch.int32: "Int", torch.int64: "Long"}
# CUDA's kernel, by the operator.
_FLOATS_ONLY = {
    "addmm": "addmm_cuda",
    "addmv": "addmv_impl_cuda",
    "baddbmm": "baddbmm_cuda",
    "bmm": "baddbmm_cuda",
    "convolution": "slow_conv2d_cuda",
    "dot": "dot",
    "max_pool2d_with_indices": "max_pool2d_with_indices_out_cuda_frame",
    "mm": "addmm_cuda",
    "mv": "addmv_impl_cuda",
    "upsample_bicubic2d": "upsample_bicubic2d_out_frame",
    "upsample_bilinear2d": "upsample_bilinear2d_out_frame",
    "_upsample_bicubic2d_aa": "upsample_gen2d_aa_out_frame",
    "_upsample_bilinear2d_aa": "upsample_gen2d_aa_out_frame",
}
_HOST_ONLY = ("histogram", "_histogramdd_bin_edges", "_histogramdd_from_bin_cts", "_histogramdd_from_bin_tensors")


def check(name: str, args: tuple[Any, ...]) -> None:
    __tracebackhide__ = True
    if name in _FLOATS_ONLY and args[0].dtype in _WHOLE:
        raise NotImplementedError(f"\"{_FLOATS_ONLY[name]}\" not implemented for '{_WHOLE[args[0].dtype]}'")
    if name in _HOST_ONLY:
        raise NotImplementedError(f"Could not run 'aten::{name}' with arguments from the 'CUDA' backend.")
