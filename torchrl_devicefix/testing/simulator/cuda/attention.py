"""When CUDA fuses attention, and what follows: no second derivative, and no matrix of scores in its memory."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.backends import cuda

from torchrl_devicefix.testing.simulator import layouts, usage
from torchrl_devicefix.testing.simulator.cuda import derivatives

_ATTENTION = torch.ops.aten.scaled_dot_product_attention.default
_WIDEST_FLASH_HEAD = 256


def register() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    for key in ("AutogradPrivateUse1", "PrivateUse1"):  # the second is for inference mode
        library.impl(_ATTENTION, _attend, key)
    return library


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None, *args: Any, **kwargs: Any) -> Tensor:
    __tracebackhide__ = True
    inputs, kernel = (query, key, value), None
    if all(derivatives.is_plain(one) and one.is_cuda and layouts.is_dense(one) for one in inputs):
        kernel = _fused_kernel(query, key, value, mask, kwargs.get("enable_gqa", False))
        if kernel is None and not cuda.math_sdp_enabled():
            raise RuntimeError("No available kernel. Aborting execution.")
    if kernel is not None:
        message = f"derivative for aten::_scaled_dot_product_{kernel}_attention_backward is not implemented"
        inputs = derivatives.only_once(inputs, message)
    unfused = torch._C.DispatchKey.CompositeImplicitAutograd
    if kernel is None:
        return _ATTENTION._op_dk(unfused, *inputs, mask, *args, **kwargs)
    with usage.uncounted():
        result = _ATTENTION._op_dk(unfused, *inputs, mask, *args, **kwargs)
        usage.leave_backward_uncounted(result, inputs if mask is None else (*inputs, mask))
    return result.clone()


def _fused_kernel(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_grouped: bool) -> str | None:
    """The choice on a GPU of compute capability 8.0."""
    inputs = (query, key, value)
    if not all(one.ndim == 4 and one.numel() and (one.stride(-1) == 1 or one.size(-1) == 1) for one in inputs):
        return None
    if len({one.size(0) for one in inputs}) > 1 or (mask is not None and mask.ndim and mask.stride(-1) != 1):
        return None
    same_heads = len({one.size(1) for one in inputs}) == 1
    is_half = query.dtype in (torch.float16, torch.bfloat16)
    suits_flash = is_half and (same_heads or is_grouped) and query.size(-1) <= _WIDEST_FLASH_HEAD
    if cuda.flash_sdp_enabled() and suits_flash and mask is None and query.size(-1) == value.size(-1):
        return "flash"
    is_aligned = all(one.size(-1) % (8 if is_half else 4) == 0 for one in inputs)
    if cuda.mem_efficient_sdp_enabled() and (is_half or query.dtype == torch.float32) and same_heads and is_aligned:
        return "efficient"
    # It comes after the math kernel in the order of preference.
    return "cudnn" if cuda.cudnn_sdp_enabled() and not cuda.math_sdp_enabled() and suits_flash and is_aligned else None
