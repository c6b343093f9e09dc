"""``update_policy_weights_`` takes every form of weights that its docstring lists, from any device."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.collectors import BaseCollector, Collector, VanillaWeightUpdater
from torchrl.weight_update import MultiProcessWeightSyncScheme, SharedMemWeightSyncScheme, WeightSyncScheme

from torchrl_devicefix.devices.backends import CPU, is_process_private
from torchrl_devicefix.devices.location import devices_in
from torchrl_devicefix.swap import Fix, Upstream, changed_results, fix

FIX = Fix(
    "collectors.weights",
    "update_policy_weights_ fails on a module or a dict, and ignores weights_dict.",
    remedy="It takes all that its docstring lists, from any device.",
)


class BaseCollectorWeights(BaseCollector):
    @fix(FIX)
    def _extract_weights_if_needed(self, upstream: Upstream, weights: Any, model_id: str) -> Any:
        weights = upstream(weights, model_id)
        scheme = (self._weight_sync_schemes or {}).get(model_id)
        if getattr(scheme, "strategy_str", None) != "tensordict" or not isinstance(weights, dict | TensorDictBase):
            return weights
        if is_per_worker(weights):
            return {worker: _ready_to_share(as_tensordict(own)) for worker, own in weights.items()}
        return as_tensordict(weights)

    @fix(FIX)
    def _send_weights_scheme(
        self, upstream: Upstream, *, model_id: str, scheme: Any, processed_weights: Any, worker_ids: Any
    ) -> None:
        for weights, workers in _deliveries(scheme, processed_weights, worker_ids):
            upstream(model_id=model_id, scheme=scheme, processed_weights=weights, worker_ids=workers)

    @fix(FIX)
    def _legacy_weight_update_impl(self, upstream: Upstream, policy_or_weights: Any = None, **kwargs: Any) -> None:
        if type(self.weight_updater) is VanillaWeightUpdater:  # another updater may want the weights as they are
            policy_or_weights = as_tensordict(_own_share(self, policy_or_weights))
        upstream(policy_or_weights, **kwargs)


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
        changed_results(FIX)
        return None

    @fix(FIX)
    def _maybe_fallback_update(
        self, upstream: Upstream, policy_or_weights: Any = None, *, model_id: str | None = None
    ) -> None:
        weights = _own_share(self, policy_or_weights)
        if weights is not None and model_id in (None, "policy") and hasattr(self, "_policy_w_state_dict"):
            weights = as_tensordict(weights)
            check_shapes(weights, TensorDict.from_module(self._policy_w_state_dict))
        upstream(weights, model_id=model_id)


def is_per_worker(weights: Any) -> bool:
    return isinstance(weights, dict) and bool(weights) and all(isinstance(key, int) for key in weights)


def _own_share(collector: Any, weights: Any) -> Any:
    if not is_per_worker(weights):
        return weights
    if (worker := collector.worker_idx or 0) not in weights:
        raise KeyError(f"The weights are for the workers {list(weights)}, and this is worker {worker}.")
    return weights[worker]


def _deliveries(scheme: Any, weights: Any, worker_ids: Any) -> list[tuple[Any, Any]]:
    """One scheme tells workers apart only by ``worker_ids``, and the other only by a dict."""
    workers = [worker_ids] if isinstance(worker_ids, int) else worker_ids
    by_index = isinstance(workers, list | tuple) and bool(workers) and all(isinstance(one, int) for one in workers)
    if isinstance(scheme, MultiProcessWeightSyncScheme):
        if is_per_worker(weights):
            return [(own, worker) for worker, own in weights.items() if not by_index or worker in workers]
    elif isinstance(scheme, SharedMemWeightSyncScheme) and scheme.per_worker_weights and by_index:
        if is_per_worker(weights):
            named = {worker: own for worker, own in weights.items() if worker in workers}
            return [(named, list(named))] if named else []
        # The scheme's own way to find the weights would also write them to every worker's buffer.
        found = WeightSyncScheme.prepare_weights(scheme, weights, scheme.model_id, scheme.strategy, scheme.context)
        if isinstance(own := as_tensordict(found), TensorDictBase):
            return [(dict.fromkeys(workers, _ready_to_share(own)), worker_ids)]
    return [(weights, worker_ids)]


def as_tensordict(weights: Any) -> Any:
    if isinstance(weights, torch.nn.Module) and not hasattr(weights, "data"):
        return TensorDict.from_module(weights)
    if isinstance(weights, dict):
        return TensorDict(dict(_leaves(weights, ())))
    if isinstance(weights, TensorDictBase) and any("." in key for key in weights.keys()):  # noqa: SIM118
        return weights.detach().unflatten_keys(".")
    return weights


def _leaves(weights: Mapping[Any, Any], prefix: tuple[str, ...]) -> Any:
    """Read a nested dict and a ``state_dict()`` alike."""
    for name, value in weights.items():
        key = (*prefix, *(name.split(".") if isinstance(name, str) else name))
        if isinstance(value, Mapping):
            yield from _leaves(value, key)
        elif isinstance(value, torch.Tensor):
            yield key, value.detach()
        elif isinstance(value, np.ndarray):
            yield key, torch.as_tensor(value)


def _ready_to_share(weights: Any) -> Any:
    """Upstream copies these into shared memory without blocking, and waits for CUDA alone."""
    if isinstance(weights, TensorDictBase) and any(map(is_process_private, devices_in(weights))):
        return weights.to(CPU, non_blocking=False)
    return weights


def check_shapes(weights: Any, own: TensorDictBase) -> None:
    """A copy that fails halfway would leave a mix of two policies."""
    if not isinstance(weights, TensorDictBase):
        return
    for key, target in own.items(True, True):
        source = weights.get(key, None)
        lazy = any(map(torch.nn.parameter.is_lazy, (source, target)))
        if isinstance(source, torch.Tensor) and not lazy and source.shape != target.shape:
            raise ValueError(f"The weight {key!r} has the shape {list(source.shape)}, not {list(target.shape)}.")
