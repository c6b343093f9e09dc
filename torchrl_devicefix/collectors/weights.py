"""``update_policy_weights_`` takes every form of weights that its docstring lists, from any device."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.collectors import BaseCollector, Collector

from torchrl_devicefix.placement.devices import CPU, is_accelerator
from torchrl_devicefix.placement.whereabouts import devices_in
from torchrl_devicefix.swap import Upstream, fix

FIX = "collectors.weights"


class BaseCollectorWeights(BaseCollector):
    @fix(FIX)
    def _extract_weights_if_needed(self, upstream: Upstream, weights: Any, model_id: str) -> Any:
        weights = upstream(weights, model_id)
        scheme = (self._weight_sync_schemes or {}).get(model_id)
        if getattr(scheme, "strategy_str", None) != "tensordict" or not isinstance(weights, dict):
            return weights
        if _is_per_worker(weights):
            return {worker: _ready_to_share(_as_tensordict(own)) for worker, own in weights.items()}
        return _as_tensordict(weights)


class CollectorWeights(Collector):
    @fix(FIX)
    def _weight_update_impl(self, upstream: Upstream, policy_or_weights: Any = None, **kwargs: Any) -> None:
        by_model = kwargs.get("weights_dict")
        if not by_model or self._weight_sync_schemes or policy_or_weights is not None or kwargs.get("model_id"):
            return upstream(policy_or_weights, **kwargs)
        # Without a scheme upstream drops weights_dict, and copies the original policy's weights instead.
        for model_id in by_model:
            try:
                self.get_model(model_id)
            except (AttributeError, KeyError, IndexError) as error:
                raise KeyError(f"Collector has no local weight target for model_id={model_id!r}.") from error
        for model_id, weights in by_model.items():
            upstream(weights, **{**kwargs, "weights_dict": None, "model_id": model_id})
        return None

    @fix(FIX)
    def _maybe_fallback_update(
        self, upstream: Upstream, policy_or_weights: Any = None, *, model_id: str | None = None
    ) -> None:
        weights = policy_or_weights
        if _is_per_worker(weights):
            if (worker := self.worker_idx or 0) not in weights:
                raise KeyError(f"The weights are for the workers {list(weights)}, and this is worker {worker}.")
            weights = weights[worker]
        if weights is not None and model_id in (None, "policy") and hasattr(self, "_policy_w_state_dict"):
            weights = _as_tensordict(weights)
            _check_fit(weights, TensorDict.from_module(self._policy_w_state_dict))
        upstream(weights, model_id=model_id)


def _is_per_worker(weights: Any) -> bool:
    return isinstance(weights, dict) and bool(weights) and all(isinstance(key, int) for key in weights)


def _as_tensordict(weights: Any) -> Any:
    if isinstance(weights, torch.nn.Module) and not hasattr(weights, "data"):
        return TensorDict.from_module(weights)
    if isinstance(weights, dict):
        return TensorDict(dict(_leaves(weights, ())))
    return weights


def _leaves(weights: Mapping[Any, Any], prefix: tuple[str, ...]) -> Any:
    """Read a nested dict and a ``state_dict()`` alike."""
    for name, value in weights.items():
        key = (*prefix, *(name.split(".") if isinstance(name, str) else name))
        if isinstance(value, Mapping):
            yield from _leaves(value, key)
        elif isinstance(value, torch.Tensor):
            yield key, value.detach()


def _ready_to_share(weights: Any) -> Any:
    """Upstream copies these into shared memory without blocking, and waits for CUDA alone."""
    if isinstance(weights, TensorDictBase) and any(is_accelerator(d) and d.type != "cuda" for d in devices_in(weights)):
        return weights.to(CPU, non_blocking=False)
    return weights


def _check_fit(weights: Any, own: TensorDictBase) -> None:
    """A copy that fails halfway would leave a mix of two policies."""
    if not isinstance(weights, TensorDictBase):
        return
    for key, target in own.items(True, True):
        source = weights.get(key, None)
        lazy = any(map(torch.nn.parameter.is_lazy, (source, target)))
        if isinstance(source, torch.Tensor) and not lazy and source.shape != target.shape:
            raise ValueError(f"The weight {key!r} has the shape {list(source.shape)}, not {list(target.shape)}.")
