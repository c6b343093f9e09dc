"""What CUDA's kernels take and the CPU's do not, computed on host tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

_HALVES = {torch.float16: torch.float32, torch.bfloat16: torch.float32}
_POOLS_AND_LOSSES = """
    avg_pool3d avg_pool3d_backward multi_margin_loss multi_margin_loss_backward multilabel_margin_loss_forward
    multilabel_margin_loss_backward _upsample_bilinear2d_aa _upsample_bilinear2d_aa_backward _upsample_bicubic2d_aa
    _upsample_bicubic2d_aa_backward
"""
# The dtype that the CPU computes in instead, by the operator.
_WIDER: dict[str, dict[torch.dtype, torch.dtype]] = {
    **dict.fromkeys(_POOLS_AND_LOSSES.split(), _HALVES),
    "abs": {torch.bool: torch.uint8},
    "histc": dict.fromkeys((torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64), torch.float64),
}
_PRODUCTS = {"mm": 2, "bmm": 2, "addmm": 3, "baddbmm": 3}  # with the number of their tensors


def host_kernel(op: torch._ops.OpOverload) -> Callable[..., Any]:
    """What computes the operator for a posed GPU. For most, that is the operator itself."""
    name = op.overloadpacket.__name__
    if name in _PRODUCTS and op._overloadname.startswith("dtype"):
        return functools.partial(_product, getattr(torch, name), _PRODUCTS[name])
    if name in _WIDER:
        return functools.partial(_widened, op, _WIDER[name])
    if name in ("trace", "nansum"):
        return functools.partial(_summed, op)
    return _ONLY_ON_CUDA.get(name, op) if op._overloadname == "default" else op


def names() -> list[str]:
    """The operators that have no CPU kernel at all."""
    return [*_ONLY_ON_CUDA, *(f"{name}.{overload}" for name in _PRODUCTS for overload in ("dtype", "dtype_out"))]


def _widened(op: Any, wider: dict[torch.dtype, torch.dtype], /, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    dtype = args[0].dtype
    if dtype not in wider:
        return op(*args, **kwargs)
    outs = [kwargs.pop(argument.name) for argument in op._schema.arguments if argument.is_out]
    result = op.overloadpacket(
        *tree_map_only(Tensor, lambda one: one.to(wider[dtype]) if one.dtype == dtype else one, args), **kwargs
    )
    result = tree_map_only(Tensor, lambda one: one.to(dtype) if one.dtype == wider[dtype] else one, result)
    if len(outs) > 1:
        return tuple(map(_into, outs, result))
    return _into(outs[0], result) if outs else result


def _into(out: Tensor | None, result: Tensor) -> Tensor:
    return result if out is None else out.resize_(result.shape).copy_(result)


def _summed(op: Any, data: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
    __tracebackhide__ = True
    if op.overloadpacket.__name__ == "trace":
        return op(data.long() if data.dtype == torch.bool else data, *args, **kwargs)
    if not data.is_complex():
        return op(data, *args, **kwargs)
    return torch.sum(data.masked_fill(data.isnan(), 0), *args or (None,), **kwargs)


def _product(multiply: Any, count: int, /, *args: Any, out: Tensor | None = None, **factors: Any) -> Tensor:
    __tracebackhide__ = True
    tensors, dtype = args[:count], args[count]
    given = tensors[-1].dtype
    if tensors[-2].dtype != given:
        raise RuntimeError(f"input dtypes must be the same, but got {tensors[-2].dtype} and {given}")
    if dtype not in (given, _HALVES.get(given)):
        raise RuntimeError("out_dtype must be the same as input dtype or fp32 for fp16/bf16 inputs")
    return _into(out, multiply(*(tensor.to(dtype) for tensor in tensors), **factors))


def _precise(tensor: Tensor) -> Tensor:
    return tensor.to(_HALVES.get(tensor.dtype, tensor.dtype))


def _by_channel(data: Tensor) -> Tensor:
    return _precise(data).transpose(0, 1).flatten(1)


def _spread(per_channel: Tensor, data: Tensor) -> Tensor:
    return per_channel.view(-1, *[1] * (data.ndim - 2))


def _statistics(data: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(_by_channel(data), dim=1, correction=0)
    return mean, (variance + eps).rsqrt()


def _pooled_statistics(
    data: Tensor,
    means: Tensor,
    inverse_deviations: Tensor,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor | int,
) -> tuple[Tensor, Tensor]:
    """Each row holds the statistics of one rank."""
    weights = torch.as_tensor(counts, dtype=means.dtype, device=means.device).expand(len(means))[:, None]
    total = weights.sum()
    mean = (weights * means).sum(0) / total
    squares = torch.where(weights > 0, weights * (inverse_deviations**-2 - eps + (means - mean) ** 2), 0).sum(0)
    for running, value in ((running_mean, mean), (running_variance, squares / (total - 1))):
        if running is not None:
            running.lerp_(value.to(running.dtype), momentum)
    return mean, (squares / total + eps).rsqrt()


def _normalized(
    data: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, inverse_deviation: Tensor, eps: float
) -> Tensor:
    scale = inverse_deviation if weight is None else inverse_deviation * weight
    result = (data - _spread(mean, data)) * _spread(scale, data)
    return (result if bias is None else result + _spread(bias, data)).to(data.dtype)


def _gradient_sums(
    gradient: Tensor, data: Tensor, mean: Tensor, inverse_deviation: Tensor, weight: Tensor | None, *wanted: bool
) -> tuple[Tensor | None, ...]:
    total = _by_channel(gradient).sum(1)
    centred = (_by_channel(gradient) * (_by_channel(data) - mean[:, None])).sum(1)
    dtype = total.dtype if weight is None else weight.dtype
    sums = (total, centred, (centred * inverse_deviation).to(dtype), total.to(dtype, copy=True))
    return tuple(one if is_wanted else None for one, is_wanted in zip(sums, (wanted[0], *wanted), strict=True))


def _input_gradient(
    gradient: Tensor,
    data: Tensor,
    mean: Tensor,
    inverse_deviation: Tensor,
    weight: Tensor | None,
    total: Tensor,
    centred: Tensor,
    counts: Tensor,
) -> Tensor:
    slope = _spread(centred * inverse_deviation**2 / counts.sum(), data)
    residual = gradient - _spread(total / counts.sum(), data) - (data - _spread(mean, data)) * slope
    return (residual * _spread(inverse_deviation if weight is None else inverse_deviation * weight, data)).to(
        data.dtype
    )


# SyncBatchNorm's steps.
_ONLY_ON_CUDA: dict[str, Callable[..., Any]] = {
    "batch_norm_stats": _statistics,
    "batch_norm_gather_stats": _pooled_statistics,
    "batch_norm_gather_stats_with_counts": _pooled_statistics,
    "batch_norm_elemt": _normalized,
    "batch_norm_backward_reduce": _gradient_sums,
    "batch_norm_backward_elemt": _input_gradient,
}
