"""Keeps cuDNN from moving a recurrent layer's weights away from the tensors that are tied to them.

A layer moves whichever weights it is given into a new block: on every move, and whenever a loss has swapped others
in. Detached copies, shared trunks and a collector's view of the policy would stay on the old memory.
"""

from __future__ import annotations

import torch
from torch import nn

from torchrl_devicefix.devices.backends import is_accelerator
from torchrl_devicefix.objectives.registry import losses_over, watch_losses
from torchrl_devicefix.swap import Fix, Upstream, changed_results, fix_function

FIX = Fix(
    "losses.recurrent",
    "On CUDA a recurrent layer moves its weights, and the shared, detached or target copies stop following them.",
    remedy="In a loss, weights whose memory another tensor uses stay where they are.",
)


# No hook of torch's runs before the move, and the layer need not be inside one of torchrl's modules.
@fix_function(FIX, "flatten_parameters", nn.RNNBase)  # type: ignore[arg-type]
def _flatten_parameters(layer: nn.RNNBase, upstream: Upstream) -> None:
    if not any(map(_has_other_users, layer._flat_weights)) or next(losses_over(layer), None) is None:
        upstream()
    elif torch.backends.cudnn.is_acceptable(layer._flat_weights[0]):  # type: ignore[arg-type]
        changed_results(FIX)


def _has_other_users(weight: object) -> bool:
    """That is also true of weights that are in one block already."""
    if not isinstance(weight, torch.Tensor) or not is_accelerator(weight.device) or not torch._C._has_storage(weight):
        return False
    storage = weight.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) > 2  # the weight, and `storage`


watch_losses(FIX)
