"""What the CPU's kernels take and CUDA's do not."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import torch

_WHOLE = {torch.uint8: "Byte", torch.int8: "Char", torch.int16: "Short", torch.int32: "Int", torch.int64: "Long"}
_HALVES = {torch.float16: "Half", torch.bfloat16: "BFloat16"}
_COMPLEX = {torch.complex64: "ComplexFloat", torch.complex128: "ComplexDouble"}
_BOOL = {torch.bool: "Bool"}
# CUDA's kernel and the dtypes that it lacks, by the operator.
_LACKING: dict[str, tuple[str, dict[torch.dtype, str]]] = {
    "addbmm": ("addmm_cuda", _WHOLE),
    "addmm": ("addmm_cuda", _WHOLE),
    "addmv": ("addmv_impl_cuda", _WHOLE),
    "angle": ("angle_cuda", _HALVES),
    "avg_pool2d": ("avg_pool2d_out_cuda_frame", _WHOLE),
    "avg_pool3d": ("avg_pool3d_out_cuda", _WHOLE),
    "baddbmm": ("baddbmm_cuda", _WHOLE),
    "bmm": ("baddbmm_cuda", _WHOLE),
    "convolution": ("slow_conv2d_cuda", _WHOLE),
    "dot": ("dot", _WHOLE),
    "histc": ("histc", _HALVES),
    "igamma": ("igamma_cuda", _HALVES),
    "igammac": ("igammac_cuda", _HALVES),
    "max_pool2d_with_indices": ("max_pool2d_with_indices_out_cuda_frame", _WHOLE),
    "max_pool3d_with_indices": ("max_pool3d_with_indices_out_frame", _WHOLE),
    "mm": ("addmm_cuda", _WHOLE),
    "mv": ("addmv_impl_cuda", _WHOLE),
    "native_dropout": ("fused_dropout", _WHOLE | _COMPLEX | _BOOL),
    "native_dropout_backward": ("masked_scale", _WHOLE | _COMPLEX | _BOOL),
    "upsample_bicubic2d": ("upsample_bicubic2d_out_frame", _WHOLE),
    "upsample_bilinear2d": ("upsample_bilinear2d_out_frame", _WHOLE),
    "_upsample_bicubic2d_aa": ("upsample_gen2d_aa_out_frame", _WHOLE),
    "_upsample_bilinear2d_aa": ("upsample_gen2d_aa_out_frame", _WHOLE),
    "vdot": ("vdot", _WHOLE),
}
_SCATTER_LACKS = {"prod": _COMPLEX | _BOOL, "amin": _BOOL, "amax": _BOOL}
_HOST_ONLY = ("histogram", "_histogramdd_bin_edges", "_histogramdd_from_bin_cts", "_histogramdd_from_bin_tensors")
_MOST_DIMENSIONS = 25

# The kernels that deterministic mode refuses, by the operator.
_NONDETERMINISTIC = {
    "_adaptive_avg_pool2d_backward": "adaptive_avg_pool2d_backward_cuda",
    "_adaptive_avg_pool3d_backward": "adaptive_avg_pool3d_backward_cuda",
    "_ctc_loss_backward": "ctc_loss_backward_gpu",
    "_embedding_bag_backward": "embedding_bag_backward_cuda_max",
    "_upsample_bicubic2d_aa_backward": "upsample_bicubic2d_aa_backward_out_cuda",
    "_upsample_bilinear2d_aa_backward": "upsample_bilinear2d_aa_backward_out_cuda",
    "adaptive_max_pool2d_backward": "adaptive_max_pool2d_backward_cuda",
    "avg_pool3d_backward": "avg_pool3d_backward_cuda",
    "bincount": "_bincount_cuda",
    "fractional_max_pool2d_backward": "fractional_max_pool2d_backward_cuda",
    "fractional_max_pool3d_backward": "fractional_max_pool3d_backward_cuda",
    "grid_sampler_2d_backward": "grid_sampler_2d_backward_cuda",
    "grid_sampler_3d_backward": "grid_sampler_3d_backward_cuda",
    "histc": "_histc_cuda with floating point input",
    "median": "median CUDA with indices output",
    "nanmedian": "median CUDA with indices output",
    "nll_loss2d_forward": "nll_loss2d_forward_out_cuda_template",
    "put": "put_",
    "reflection_pad1d_backward": "reflection_pad1d_backward_out_cuda",
    "reflection_pad3d_backward": "reflection_pad3d_backward_out_cuda",
    "replication_pad1d_backward": "replication_pad1d_backward_cuda",
    "replication_pad2d_backward": "replication_pad2d_backward_cuda",
    "replication_pad3d_backward": "replication_pad3d_backward_cuda",
    "scatter_reduce": "scatter_reduce_cuda_prod_",
    "upsample_bicubic2d_backward": "upsample_bicubic2d_backward_out_cuda",
    "upsample_bilinear2d_backward": "upsample_bilinear2d_backward_out_cuda",
    "upsample_linear1d_backward": "upsample_linear1d_backward_out_cuda",
    "upsample_trilinear3d_backward": "upsample_trilinear3d_backward_out_cuda",
}
_MAX_MODE, _NO_REDUCTION = 2, 0
# Of those, the ones that are refused only for some arguments.
_ONLY_IF: dict[str, Callable[[tuple[Any, ...]], bool]] = {
    "_embedding_bag_backward": lambda args: args[8] == _MAX_MODE,
    "bincount": lambda args: len(args) > 1 and args[1] is not None,
    "histc": lambda args: args[0].is_floating_point(),
    "median": lambda args: len(args) > 1,
    "nanmedian": lambda args: len(args) > 1,
    "nll_loss2d_forward": lambda args: args[3] != _NO_REDUCTION,
    "put": lambda args: len(args) > 3 and args[3],  # without accumulation, the CPU's kernel refuses too
    "scatter_reduce": lambda args: args[4] == "prod",
}


def check(name: str, args: tuple[Any, ...]) -> None:
    """``name`` is the operator's, without the underscore of an in-place form."""
    __tracebackhide__ = True
    kernel, lacking = _LACKING.get(name, ("", None))
    if name == "scatter_reduce":
        kernel, lacking = "cuda_scatter_gather_base_kernel_func", _SCATTER_LACKS.get(args[4])
    if lacking and args[0].dtype in lacking:
        raise NotImplementedError(f"\"{kernel}\" not implemented for '{lacking[args[0].dtype]}'")
    if name in _HOST_ONLY:
        raise NotImplementedError(f"Could not run 'aten::{name}' with arguments from the 'CUDA' backend.")
    if name == "native_layer_norm":
        _check_dtypes_agree(args[0], args[2:4])
    elif name == "native_group_norm":
        _check_dtypes_agree(args[0], args[1:3])
    elif name in ("median", "nanmedian") and len(args) > 1 and args[0].ndim >= _MOST_DIMENSIONS:
        raise RuntimeError(f"CUDA Tensors cannot have more than {_MOST_DIMENSIONS} dimensions")
    if name in _NONDETERMINISTIC and torch.are_deterministic_algorithms_enabled() and _ONLY_IF.get(name, bool)(args):
        _alert(_NONDETERMINISTIC[name])


def _check_dtypes_agree(data: torch.Tensor, parameters: tuple[Any, ...]) -> None:
    """Only the CPU normalises half-precision data with float32 weights."""
    for parameter in parameters:
        if parameter is not None and data.dtype in _HALVES and parameter.dtype == torch.float32:
            raise RuntimeError(f"expected scalar type {_HALVES[data.dtype]} but found Float")


def _alert(kernel: str) -> None:
    start = f"{kernel} does not have a deterministic implementation, but you set 'torch.use_deterministic_algorithms"
    if not torch.is_deterministic_algorithms_warn_only_enabled():
        raise RuntimeError(f"{start}(True)'. Turn determinism off for this operation, or pass warn_only=True.")
    warnings.warn(f"{start}(True, warn_only=True)'.", stacklevel=2)
