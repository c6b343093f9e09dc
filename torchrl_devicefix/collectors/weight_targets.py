"""An update of weights reaches the workers and the tensors that it names, or raises before it changes anything."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import nn
from torchrl.collectors import BaseCollector, Collector, VanillaWeightUpdater
from torchrl.collectors.weight_update import MultiProcessedWeightUpdater
from torchrl.weight_update import MultiProcessWeightSyncScheme, SharedMemWeightSyncScheme, WeightStrategy
from torchrl.weight_update.utils import _resolve_model

from torchrl_devicefix.collectors.weights import as_tensordict, check_shapes, is_per_worker
from torchrl_devicefix.state.compiled_keys import is_compiled_anywhere, renames
from torchrl_devicefix.swap import Fix, Upstream, changed_results, fix

FIX = Fix(
    "collectors.weight_targets",
    "update_policy_weights_ ignores keys that the policy lacks, and also updates workers that were not named.",
    remedy="It raises, names the keys or the workers, and changes nothing. Names may differ in what is compiled.",
)
_EXTRA_STATE = {"_extra_state", "__extra_state__"}


class BaseCollectorWeightTargets(BaseCollector):
    @fix(FIX)
    def update_policy_weights_(self, upstream: Upstream, policy_or_weights: Any = None, **kwargs: Any) -> None:
        model_id = kwargs.get("model_id") or "policy"
        policy_or_weights = _named_for(self, model_id, policy_or_weights)
        kwargs |= {name: _named_for(self, model_id, kwargs[name]) for name in ("weights", "policy") if name in kwargs}
        if isinstance(by_model := kwargs.get("weights_dict"), dict):
            kwargs["weights_dict"] = {name: _named_for(self, name, weights) for name, weights in by_model.items()}
        given = (policy_or_weights, kwargs.get("weights"), kwargs.get("policy"))
        only = {model_id: next((one for one in given if one is not None), None)}
        for model_id, weights in (kwargs.get("weights_dict") or only).items():
            _check(self, model_id, weights, _listed(kwargs.get("worker_ids")))
        upstream(policy_or_weights, **kwargs)
        if (named := _listed(kwargs.get("worker_ids"))) and len(named) < getattr(self, "num_workers", 1):
            changed_results(FIX)


class _Receiver(WeightStrategy):
    """Where only a worker has the model: one made by a factory, or one on another node."""

    @fix(FIX)
    def apply_weights(self, upstream: Upstream, destination: Any, weights: Any, inplace: bool = True) -> None:
        if inplace and isinstance(destination, nn.Module):
            _check_keys(as_tensordict(weights), TensorDict.from_module(destination))
        upstream(destination, weights, inplace)


def _named_for(collector: Any, model_id: str, weights: Any) -> Any:
    """The weights under the model's own names, if the two differ only in what is compiled."""
    if weights is None:
        return None
    if is_per_worker(weights):
        return {worker: _named_for(collector, model_id, share) for worker, share in weights.items()}
    targets = _targets(collector, model_id, (collector._weight_sync_schemes or {}).get(model_id))
    own = next((target for target in targets.values() if target is not None), None)
    if own is None or not isinstance(given := as_tensordict(weights), TensorDictBase):
        return weights
    names = _names(given)
    if not is_compiled_anywhere((*names, *_names(own))) or not (new := renames(names, _names(own))):
        return weights
    return as_tensordict(
        {new.get(name, name): leaf for name, leaf in zip(names, given.values(True, True), strict=True)}
    )


def _listed(worker_ids: Any) -> list[Any] | None:
    if worker_ids is None:
        return None
    return [worker_ids] if isinstance(worker_ids, int | str | torch.device) else list(worker_ids)


def _check(collector: Any, model_id: str, weights: Any, workers: list[Any] | None) -> None:
    scheme = (collector._weight_sync_schemes or {}).get(model_id)
    if not (targets := _targets(collector, model_id, scheme)):
        return
    if workers == []:
        raise ValueError("worker_ids is empty, so it names no worker to update.")
    if workers and isinstance(collector, Collector):  # its device names it too
        home = collector.policy_device or collector.env_device
        workers = [next(iter(targets)) if isinstance(one, torch.device) and one == home else one for one in workers]
    shares = weights if is_per_worker(weights) else dict.fromkeys(targets, weights)
    if unknown := [worker for worker in (*(workers or ()), *(shares if scheme else ())) if worker not in targets]:
        raise ValueError(f"There is no worker {', '.join(map(str, unknown))}. The workers are {list(targets)}.")
    receivers = defaultdict(list)
    for worker in targets.keys() & shares.keys() & set(workers or targets):
        receivers[id(shares[worker])].append(worker)
    for named in receivers.values():
        if _is_read_in_place(scheme) and len(named) < len(targets):
            _check_apart(scheme, targets, named)
        share = as_tensordict(shares[named[0]])
        for target in {id(targets[worker]): targets[worker] for worker in named}.values():
            if target is not None:
                _check_keys(share, target)
                check_shapes(share, target)


def _targets(collector: Any, model_id: str, scheme: Any) -> Mapping[Any, TensorDictBase | None]:
    """Each worker, with its weights if they are known here. Empty for a scheme or an updater with its own rules."""
    updater = collector.weight_updater
    if isinstance(scheme, MultiProcessWeightSyncScheme):  # a subclass of the next
        return dict.fromkeys(scheme._instruction_queues, _weights_of(collector, model_id))
    if isinstance(scheme, SharedMemWeightSyncScheme):
        transport = scheme.shared_transport
        return {worker: transport.unique_weights[at] for worker, at in transport._worker_to_weights_idx.items()}
    if type(updater) is MultiProcessedWeightUpdater:
        return updater._policy_weights
    if isinstance(collector, Collector) and not collector._weight_sync_schemes:
        if updater is None:
            return {collector.worker_idx or 0: _weights_of(collector, model_id)}
        if type(updater) is VanillaWeightUpdater:
            return {collector.worker_idx or 0: updater.policy_weights}
    return {}


def _weights_of(collector: Any, model_id: str) -> TensorDictBase | None:
    with contextlib.suppress(AttributeError, KeyError, IndexError):  # upstream says that there is no such model
        if isinstance(model := _resolve_model(collector, model_id), nn.Module):
            return TensorDict.from_module(model)
    return None


def _is_read_in_place(scheme: object) -> bool:
    is_shared = isinstance(scheme, SharedMemWeightSyncScheme) and not isinstance(scheme, MultiProcessWeightSyncScheme)
    return is_shared and not scheme.atomic  # type: ignore[attr-defined]


def _check_apart(scheme: Any, buffers: Mapping[int, TensorDictBase], named: list[int]) -> None:
    """Such workers act straight from the shared memory, whether they are told of an update or not."""

    def memory(worker: int) -> set[int]:
        return {leaf.data_ptr() for leaf in buffers[worker].values(True, True) if leaf.numel()}

    written = set().union(*map(memory, named if scheme.per_worker_weights else buffers))
    if others := [worker for worker in buffers if worker not in named and memory(worker) & written]:
        raise ValueError(
            f"The workers {named} cannot be updated alone: the workers {others} read the same shared memory. Build the "
            "collector with weight_sync_schemes={'policy': SharedMemWeightSyncScheme(atomic=True, "
            "per_worker_weights=True)}, or with a MultiProcessWeightSyncScheme."
        )


def _check_keys(weights: Any, own: TensorDictBase) -> None:
    if not isinstance(weights, TensorDictBase):
        return
    known = set(_names(own))
    unknown = [name for name in _names(weights) if name not in known and _EXTRA_STATE.isdisjoint(name.split("."))]
    if unknown:
        raise KeyError(f"The model has no weights named {_some(unknown)}. It has {_some(sorted(known)) or 'none'}.")


def _names(weights: TensorDictBase) -> list[str]:
    return [key if isinstance(key, str) else ".".join(key) for key in weights.keys(True, True)]


def _some(names: list[str], most: int = 20) -> str:
    return ", ".join(map(repr, names[:most])) + (f" and {len(names) - most} more" if len(names) > most else "")
