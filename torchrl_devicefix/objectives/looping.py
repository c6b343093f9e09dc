"""Networks that ``vmap`` cannot run are run in a loop, as with ``deactivate_vmap=True``."""

from __future__ import annotations

import importlib
from typing import Any

import torch
import torchrl.objectives as stock
from torch import nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.parameter import is_lazy
from torchrl.modules import BatchRenorm1d, GRUModule, LSTMModule
from torchrl.modules.tensordict_module.rnn import GRUBase, LSTMBase
from torchrl.objectives.value import ValueEstimatorBase

from torchrl_devicefix.objectives.slots import pairs_of
from torchrl_devicefix.objectives.ties import Tie, has_own_members, restore
from torchrl_devicefix.swap import Fix, Upstream, fix, fix_function

FIX = Fix(
    "losses.vmap",
    "Ensembles and value estimators fail in vmap on recurrent critics, and estimators on BatchNorm too.",
    remedy="Such networks run in a loop, as with `deactivate_vmap=True`.",
)
# The modules that have a name of their own for _vmap_func.
_MAPPING = ["cql", "crossq", "deprecated", "fql", "iql", "redq", "sac", "td3", "td3_bc", "transitive_q", "utils"]
MAPPING_MODULES = [importlib.import_module(f"{stock.__name__}.{name}") for name in _MAPPING]


@fix_function(FIX, "_vmap_func", *MAPPING_MODULES)
def _map_over_members(upstream: Upstream, module: Any, *args: Any, **kwargs: Any) -> Any:
    in_dims = args[0] if args else kwargs.get("in_dims", 0)
    maps_data = not isinstance(in_dims, tuple) or in_dims[0] is not None
    layers = module.modules() if isinstance(module, nn.Module) else ()
    # A loss always runs in recurrent mode.
    if any(_has_fused_kernel(layer) or (maps_data and isinstance(layer, LSTMModule | GRUModule)) for layer in layers):
        kwargs["pseudo_vmap"] = True
    return upstream(module, *args, **kwargs)


class SeparatesStatistics(stock.LossModule):
    @fix(FIX)
    def convert_to_functional(self, upstream: Upstream, module: Any, module_name: str, *args: Any, **kw: Any) -> None:
        """Listed critics get one view of their shared trunk's statistics, to which vmap cannot write."""
        upstream(module, module_name, *args, **kw)
        for own, leaf in pairs_of(self, module_name) if isinstance(module, list | tuple) else ():
            is_statistic = own.key[0] in own.owner._buffers and _tracks_statistics(own.owner)
            if is_statistic and not is_lazy(leaf.get()) and not has_own_members(own, leaf):
                leaf.set(leaf.get().clone(memory_format=torch.contiguous_format))
                restore(self, [Tie({leaf: leaf.get()})])


class _Estimator(ValueEstimatorBase):
    @fix(FIX)
    def _call_value_nets(self: Any, upstream: Upstream, data: Any, params: Any, *args: Any, **kwargs: Any) -> Any:
        network = kwargs.get("value_net")
        network = self.value_network if network is None else network
        layers = network.modules() if isinstance(network, nn.Module) and not self.deactivate_vmap else ()
        if not any(_cannot_map_data(layer, params is not None) for layer in layers):
            return upstream(data, params, *args, **kwargs)
        self.deactivate_vmap = True
        try:
            return upstream(data, params, *args, **kwargs)
        finally:
            self.deactivate_vmap = False


def _has_fused_kernel(layer: nn.Module) -> bool:
    """vmap has no rule for torch's. torchrl's own recurrent layers are written in Python."""
    return isinstance(layer, (nn.RNNBase, nn.LSTMCell)) and not isinstance(layer, (LSTMBase, GRUBase))


def _cannot_map_data(layer: nn.Module, maps_buffers: bool) -> bool:
    if isinstance(layer, (LSTMModule, GRUModule)):
        return bool(layer.recurrent_mode)  # it then branches on where the episodes start
    return _has_fused_kernel(layer) or (not maps_buffers and _tracks_statistics(layer))


def _tracks_statistics(layer: nn.Module) -> bool:
    return isinstance(layer, (_NormBase, BatchRenorm1d)) and layer.training and layer.running_mean is not None
