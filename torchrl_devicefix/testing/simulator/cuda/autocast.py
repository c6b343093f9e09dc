"""CUDA's autocast. PyTorch says which operators it covers, and ``ATen/autocast_mode.h`` what it does to each."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

from torchrl_devicefix.testing.simulator import kernels, memory
from torchrl_devicefix.testing.simulator.cuda import derivatives, stand_ins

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


class _Thread(threading.local):
    def __init__(self) -> None:
        #: Each weight and its cast, by the weight's id, until the outermost block ends.
        self.casts: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}


_thread = _Thread()


def register() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    for name in torch._C._dispatch_get_registrations_for_dispatch_key("AutocastCUDA"):  # type: ignore[arg-type]
        if name.startswith("aten::") and "cudnn" not in name:
            op = kernels.operator(name.removeprefix("aten::"))
            library.impl(op, functools.partial(_run, op), "AutocastPrivateUse1")
    stand_ins.wrap_function(torch, "set_autocast_enabled", _set_enabled)
    stand_ins.wrap_function(torch, "clear_autocast_cache", _clear_cache)
    return library


def cast(value: Any, dtype: torch.dtype) -> Any:
    """Cast the tensors in ``value`` that autocast applies to."""
    return tree_map(lambda leaf: leaf.to(dtype) if _is_eligible(leaf) else leaf, value)


def _cast_or_recall(value: Any, dtype: torch.dtype) -> Any:
    if not _is_eligible(value):
        return value
    is_weight = value.dtype == torch.float32 and value.requires_grad and value.is_leaf and not value._is_view()
    is_kept = torch.is_autocast_cache_enabled() and not torch.is_inference_mode_enabled()
    if not (is_weight and is_kept and derivatives.is_plain(value)):
        return value.to(dtype)
    if id(value) not in _thread.casts:
        with torch.enable_grad():  # a later use in the block may need the gradient
            _thread.casts[id(value)] = value, value.to(dtype)
    return _thread.casts[id(value)][1]


def _clear_cache(stock: Callable[[], None]) -> None:
    stock()
    _thread.casts.clear()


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
            if narrow:
                dtype = torch.get_autocast_dtype("cuda")
                args, kwargs = tree_map(lambda leaf: _cast_or_recall(leaf, dtype), (args, kwargs))
            else:
                args, kwargs = cast((args, kwargs), torch.float32)
        return op(*args, **kwargs)
