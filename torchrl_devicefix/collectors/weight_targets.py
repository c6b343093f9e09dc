"""An update of weights reaches the workers and the tensors that it names, or raises before it changes anything."""

from __future__ import annotations

import contextlib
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
from torchrl_devicefix.swap import Fix, Upstream, fix

FIX = Fix(
    "collectors.weight_targets",
    "update_policy_weights_ ignores keys that the policy lacks, and also updates workers that were not named.",
    remedy="It raises, names the keys or the workers, and changes nothing.",
)
_EXTRA_STATE = {"_extra_state", "__extra_state__"}


class BaseCollectorWeightTargets(BaseCollector):
    @fix(FIX)
    def update_policy_weights_(self, upstream: Upstream, policy_or_weights: Any = None, **kwargs: Any) -> None:
        given = (policy_or_weights, kwargs.get("weights"), kwargs.get("policy"))
        only = {kwargs.get("model_id") or "policy": next((one for one in given if one is not None), None)}
        for model_id, weights in (kwargs.get("weights_dict") or only).items():
            _check(self, model_id, weights, _listed(kwargs.get("worker_ids")))
        upstream(policy_or_weights, **kwargs)


class _Receiver(WeightStrategy):
    """Where only a worker has the model: one made by a factory, or one on another node."""

    @fix(FIX)
    def apply_weights(self, upstream: Upstream, destination: Any, weights: Any, inplace: bool = True) -> None:
        if inplace and isinstance(destination, nn.Module):
            _check_keys(as_tensordict(weights), TensorDict.from_module(destination))
        upstream(destination, weights, inplace)


def _listed(worker_ids: Any) -> list[Any] | None:
    if worker_ids is None:
        return None
    return [worker_ids] if isinstance(worker_ids, int | str | torch.device) else list(worker_ids)


def _check(collector: Any, model_id: str, weights: Any, workers: list[Any] | None) -> None:
    schemes, updater = collector._weight_sync_schemes or {}, collector.weight_updater
    scheme = schemes.get(model_id)
    targets: Mapping[Any, Any] = {}
    if isinstance(scheme, SharedMemWeightSyncScheme) and scheme.shared_transport._unique_weights:
        transport = scheme.shared_transport
        targets = {worker: transport.unique_weights[at] for worker, at in transport._worker_to_weights_idx.items()}
    elif isinstance(scheme, MultiProcessWeightSyncScheme):
        targets = dict.fromkeys(scheme._instruction_queues, _weights_of(collector, model_id))
    elif type(updater) is MultiProcessedWeightUpdater:
        targets = updater._policy_weights
    elif isinstance(collector, Collector) and not schemes and type(updater) in (VanillaWeightUpdater, type(None)):
        own = _weights_of(collector, model_id) if updater is None else updater.policy_weights
        workers = workers and [collector.worker_idx or 0 if _is_at(collector, one) else one for one in workers]
        if workers == []:
            raise ValueError("worker_ids is empty, so it names no worker to update.")
        targets = {collector.worker_idx or 0: own}
    if not targets:  # other schemes and updaters have their own idea of workers and of weights
        return
    if unknown := [worker for worker in workers or () if worker not in targets]:
        raise ValueError(f"There is no worker {', '.join(map(str, unknown))}. The workers are {list(targets)}.")
    shares = weights if is_per_worker(weights) else dict.fromkeys(targets, weights)
    if scheme is not None and (unknown := [worker for worker in shares if worker not in targets]):
        raise ValueError(f"There is no worker {', '.join(map(str, unknown))}. The workers are {list(targets)}.")
    named = [worker for worker in targets if worker in shares and (workers is None or worker in workers)]
    if isinstance(scheme, SharedMemWeightSyncScheme) and not scheme.atomic and len(named) < len(targets):
        _check_apart(scheme, targets, named)
    for share, target in {(id(shares[w]), id(targets[w])): (shares[w], targets[w]) for w in named}.values():
        if share is not None and target is not None:
            _check_keys(share := as_tensordict(share), target)
            check_shapes(share, target)


def _is_at(collector: Any, device: object) -> bool:
    return isinstance(device, torch.device) and device == (collector.policy_device or collector.env_device)


def _weights_of(collector: Any, model_id: str) -> TensorDictBase | None:
    with contextlib.suppress(AttributeError, KeyError, IndexError):  # upstream says that there is no such model
        if isinstance(model := _resolve_model(collector, model_id), nn.Module):
            return TensorDict.from_module(model)
    return None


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
