"""Noisy layers in a loss. A loss turns exploration off, and with it the noise through which their scales learn."""

from __future__ import annotations

import copy
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.parameter import is_lazy
from torchrl.modules import NoisyLinear
from torchrl.objectives import common

from torchrl_devicefix.objectives import graph_breaks
from torchrl_devicefix.objectives.registry import losses_over, watch_losses
from torchrl_devicefix.objectives.slots import functional_networks
from torchrl_devicefix.objectives.ties import aliases
from torchrl_devicefix.swap import Fix, Upstream, changed_results, fix, fix_function

FIX = Fix(
    "losses.noise",
    "A loss runs a NoisyLinear without its noise, so sigma gets no gradient, and a target's noise is never drawn anew.",
    remedy="In a loss a layer in training mode is noisy, and `reset_noise` also draws for its targets and ensembles.",
)


class _Thread(threading.local):
    """An evaluation on another thread stays free of noise."""

    def __init__(self) -> None:
        self.is_in_a_loss = False


_thread = _Thread()


class _InALoss:
    def __init__(self, exploration: Any) -> None:
        self.exploration, self.was_in_a_loss = exploration, False

    def __enter__(self) -> None:
        self.exploration.__enter__()
        self.was_in_a_loss, _thread.is_in_a_loss = _thread.is_in_a_loss, True

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        _thread.is_in_a_loss = self.was_in_a_loss
        self.exploration.__exit__(kind, error, traceback)


# That module uses the name only around `forward` and the `*loss` methods of every loss, a user's included.
@fix_function(FIX, "set_exploration_type", common)
def _enter_loss(upstream: Upstream, *args: Any, **kwargs: Any) -> _InALoss:
    return _InALoss(upstream(*args, **kwargs))


class _NoisyLinear(NoisyLinear):
    # The noise is cloned, so that it may be reset between the forward and the backward pass.
    @fix(FIX)
    def weight(self, upstream: Upstream) -> torch.Tensor:  # type: ignore[override]
        if self.training and _thread.is_in_a_loss:
            changed_results(FIX)
            return self.weight_mu + self.weight_sigma * self.weight_epsilon.clone()
        return upstream()

    @fix(FIX)
    def bias(self, upstream: Upstream) -> torch.Tensor | None:  # type: ignore[override]
        if self.training and _thread.is_in_a_loss and self.bias_mu is not None:
            return self.bias_mu + self.bias_sigma * self.bias_epsilon.clone()
        return upstream()

    @fix(FIX)
    def reset_noise(self, upstream: Upstream) -> None:
        upstream()
        if not torch.compiler.is_dynamo_compiling():
            _reset_copies(self)
        elif graph_breaks.may_leave():
            _reset_copies_outside_the_graph(self)


def _reset_copies(layer: Any) -> None:
    for noise in _other_noises(layer):
        changed_results(FIX)
        stand_in = copy.copy(layer)
        vars(stand_in)["_buffers"] = noise
        stand_in.reset_noise()


_reset_copies_outside_the_graph = torch.compiler.disable(_reset_copies)


def _other_noises(layer: Any) -> Iterator[dict[str, torch.Tensor]]:
    """The layer's buffers in each target and each member of an ensemble. While it runs as one member, that one's."""
    own = layer.weight_epsilon
    for loss in losses_over(layer):
        for name, network, params in functional_networks(loss):
            path = next((path for path, part in network.named_modules() if part is layer), None)
            if path is None:
                continue
            sources = _rows(params, path, layer)
            targets = _rows(loss._modules.get(f"target_{name}_params"), path, layer)
            running = [at for at, row in enumerate(sources) if aliases(row["weight_epsilon"], own)]
            yield from [targets[at] for at in running if targets] if running else [*sources, *targets]


def _rows(params: Any, path: str, layer: Any) -> list[dict[str, torch.Tensor]]:
    """Empty while a lazy layer has not given them their shapes."""
    if params is None:
        return []
    key = path.split(".") if path else []
    noise = {name: params.get((*key, name), None) for name in layer._buffers}
    for name, tensor in noise.items():
        if tensor is None or is_lazy(tensor) or tensor.shape[params.batch_dims :] != layer._buffers[name].shape:
            return []
    if not params.batch_dims:
        return [noise]
    return [{name: tensor[member] for name, tensor in noise.items()} for member in range(len(params))]


watch_losses(FIX)
