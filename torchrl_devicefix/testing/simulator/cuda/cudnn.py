"""What cuDNN does to recurrent layers, and asks of them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.backends.cudnn.rnn
from torch.utils._pytree import tree_leaves

from torchrl_devicefix.testing.simulator import memory
from torchrl_devicefix.testing.simulator.cuda import autocast, derivatives, stand_ins

_VERSION = 90000
_NO_SECOND_DERIVATIVE = (
    "the derivative for '_cudnn_rnn_backward' is not implemented. Double backwards is not supported for CuDNN RNNs. "
    "Run the forward pass under torch.backends.cudnn.flags(enabled=False)."
)


def register() -> None:
    # Its public functions call these through the module that torch.backends.cudnn stands in front of.
    vars(torch.backends.cudnn.m).update(_init=lambda: True, is_available=lambda: True, version=lambda: _VERSION)  # type: ignore[attr-defined]
    vars(torch._C).update(_cuda_get_cudnn_benchmark_limit=lambda: 10, _cuda_set_cudnn_benchmark_limit=lambda _: None)
    torch.backends.cudnn.rnn.get_cudnn_mode = lambda mode: 0
    vars(torch).update(_use_cudnn_rnn_flatten_weight=lambda: True, _cudnn_rnn_flatten_weight=_move_into_one_block)
    for name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
        stand_ins.wrap_function(torch._VF, name, _run_layer)


def _move_into_one_block(weights: list[torch.Tensor], *_: Any) -> torch.Tensor:
    """Each tensor stays the same object, and leaves its memory to whatever aliased it."""
    block = torch.cat([weight.reshape(-1) for weight in weights])
    for weight, part in zip(weights, block.split([weight.numel() for weight in weights]), strict=True):
        memory.lay_out(weight, block.untyped_storage(), part.view_as(weight))  # which autograd does not see
    return block


def _run_layer(stock: Callable[..., Any], *args: Any) -> Any:
    __tracebackhide__ = True
    is_packed = not isinstance(args[3], bool)
    data, (state, weights, _, _, _, is_training, *_) = args[0], args[1 + is_packed :]
    for kind, tensors in (("parameter", weights), ("hidden", tree_leaves(state))):
        if (stray := next((t for t in tensors if t.device != data.device), None)) is not None:
            raise RuntimeError(
                f"Input and {kind} tensors are not at the same device, found input tensor at {data.device} and "
                f"{kind} tensor at {stray.device}"
            )
    if not torch.backends.cudnn.is_acceptable(data):
        return stock(*args)
    if not all(tensor.is_contiguous() for tensor in tree_leaves(state)):
        raise RuntimeError("rnn: hx is not contiguous")
    if torch.is_autocast_enabled("cuda"):
        args = autocast.cast(args, torch.get_autocast_dtype("cuda"))
    results = stock(*derivatives.only_once(args, _NO_SECOND_DERIVATIVE))
    if not is_training:
        for result in results:
            if result.requires_grad:
                result.register_hook(_refuse_backward)
    return results


def _refuse_backward(_: torch.Tensor) -> None:
    raise RuntimeError("cudnn RNN backward can only be called in training mode")
