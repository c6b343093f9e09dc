"""Losses and ``DistributedDataParallel``."""

from __future__ import annotations

from typing import Any

import torch
import torchrl.objectives as stock
from tensordict import is_tensor_collection
from torch import nn
from torch.nn.parallel import DistributedDataParallel, distributed

from torchrl_devicefix.objectives.slots import pairs_of
from torchrl_devicefix.swap import Fix, Upstream, adds, fix, fix_function

FIX = Fix(
    "losses.distributed",
    "An ensemble bypasses its critic's DistributedDataParallel, and one around a loss fails with unused parameters.",
    remedy="The first is refused with the way that works, which is the second.",
)
_IGNORED = "_ddp_params_and_buffers_to_ignore"


def _ignored(loss: nn.Module) -> list[str]:
    """An ensemble's views of a shared trunk cannot be written to, and get their values with the trunk."""
    buffers = loss.named_buffers(remove_duplicate=False)
    views = [name for name, buffer in buffers if buffer.layout == torch.strided and buffer.stride()[:1] == (0,)]
    return [*vars(loss).get(_IGNORED, ()), *views]


def _ignore(loss: nn.Module, names: list[str]) -> None:
    vars(loss)[_IGNORED] = names


class SharesAcrossRanks(stock.LossModule):
    @fix(FIX)
    def convert_to_functional(self, upstream: Upstream, module: Any, module_name: str, *args: Any, **kw: Any) -> None:
        upstream(module, module_name, *args, **kw)
        wrappers = (part for part in vars(self)[module_name].modules() if isinstance(part, DistributedDataParallel))
        watched = {id(weight) for part in wrappers if part.process_group.size() > 1 for weight in part.parameters()}
        for own, leaf in pairs_of(self, module_name) if watched else ():
            weight, used = own.get(), leaf.get()
            if id(weight) in watched and weight.requires_grad and isinstance(used, nn.Parameter) and used is not weight:
                raise TypeError(
                    f"{type(self).__name__} trains copies of the weights of {module_name}, which its "
                    "DistributedDataParallel would never synchronise. Pass the plain network, and wrap the loss "
                    "instead: DistributedDataParallel(loss)."
                )

    _ddp_params_and_buffers_to_ignore = adds(FIX)(property(_ignored, _ignore))  # type: ignore[type-var]


# No hook of torch's lets an output say which tensors it holds.
@fix_function(FIX, "_find_tensors", distributed)
def _find_tensors(upstream: Upstream, obj: Any) -> Any:
    if not is_tensor_collection(obj):
        return upstream(obj)
    return [leaf for leaf in obj.values(True, True) if isinstance(leaf, torch.Tensor)]
