"""A worker gives its policy the very tensors through which it receives weights, and cuDNN may move those."""

from __future__ import annotations

from typing import Any

from torch import nn
from torchrl.weight_update import SharedMemWeightSyncScheme

from torchrl_devicefix.swap import Fix, Upstream, changed_results, fix

FIX = Fix(
    "collectors.recurrent_weights",
    "On CUDA a worker's recurrent layer leaves the shared memory, and keeps its old weights after every update.",
    remedy="The worker keeps its own view of that memory, and copies each update from there.",
)


class _Scheme(SharedMemWeightSyncScheme):
    @fix(FIX)
    def _setup_connection_and_weights_on_receiver_impl(self: Any, upstream: Upstream, **kwargs: Any) -> None:
        upstream(**kwargs)
        shared = getattr(self, "_receiver_shared_weights", None)
        layers = self.model.modules() if shared is not None and isinstance(self.model, nn.Module) else ()
        if recurrent := [layer for layer in layers if isinstance(layer, nn.RNNBase)]:
            if not all(weight.is_cpu for layer in recurrent for weight in layer.parameters()):
                changed_results(FIX)
            self._receiver_shared_weights = shared.apply(lambda weight: weight.data)  # type: ignore[union-attr]
