"""CUDA's autocast. PyTorch says which operators it covers, and ``ATen/autocast_mode.h`` what it does to each."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

from torchrl_devicefix.testing.simulator import kernels, memory
from torchrl_devicefix.testing.simulator.cuda import stand_ins

#: Operators whose inputs take the autocast dtype, and those whose inputs take the widest among them.
NARROWED = frozenset(
    """
    _convolution conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d conv_transpose3d convolution prelu
    addmm addmv addr matmul einsum mm mv linalg_vecdot linear addbmm baddbmm bmm chain_matmul linalg_multi_dot
    _thnn_fused_lstm_cell _thnn_fused_gru_cell lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell
    _scaled_dot_product_flash_attention scaled_dot_product_attention
    """.split()  # noqa: SIM905
)
PROMOTED = frozenset(
    "addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot scatter_add".split()  # noqa: SIM905
)
_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)  # type: ignore[attr-defined]


def register() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    for name in torch._C._dispatch_get_registrations_for_dispatch_key("AutocastCUDA"):  # type: ignore[arg-type]
        if name.startswith("aten::") and "cudnn" not in name:
            op = kernels.operator(name.removeprefix("aten::"))
            library.impl(op, functools.partial(_run, op), "AutocastPrivateUse1")
    stand_ins.wrap_function(torch, "set_autocast_enabled", _set_enabled)
    return library


def cast(value: Any, dtype: torch.dtype) -> Any:
    """Cast the tensors in ``value`` that autocast applies to."""
    return tree_map(lambda leaf: leaf.to(dtype) if _is_eligible(leaf) else leaf, value)


def _set_enabled(stock: Callable[..., None], *args: Any) -> None:
    stock(*args)
    if len(args) == 1 or args[0] == "cuda":
        stock(memory.NAME, args[-1])


def _is_eligible(value: Any) -> bool:
    is_float = isinstance(value, torch.Tensor) and value.is_floating_point() and value.dtype != torch.float64
    return is_float and value.is_cuda


def _run(op: torch._ops.OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    name = op.overloadpacket.__name__
    eligible = list(filter(_is_eligible, tree_leaves((args, kwargs)))) if torch.is_autocast_enabled("cuda") else []
    if eligible and name == "binary_cross_entropy":
        raise RuntimeError(
            "torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to autocast. "
            "Use binary_cross_entropy_with_logits or BCEWithLogitsLoss."
        )
    with torch._C._ExcludeDispatchKeyGuard(_KEY):
        if eligible:
            narrow = name in NARROWED or (name in PROMOTED and all(leaf.dtype != torch.float32 for leaf in eligible))
            args, kwargs = cast((args, kwargs), torch.get_autocast_dtype("cuda") if narrow else torch.float32)
        return op(*args, **kwargs)
