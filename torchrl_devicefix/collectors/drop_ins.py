"""The collectors under upstream's names, with every fix of this package."""

from __future__ import annotations

from typing import Any

from torchrl import collectors as stock
from torchrl._comm.backends import _get_service_backend

from torchrl_devicefix.collectors.devices import CollectorDevices
from torchrl_devicefix.collectors.fast_rollout import CollectorFastRollout
from torchrl_devicefix.collectors.multi_devices import (
    MultiAsyncCollectorDevices,
    MultiCollectorDevices,
    MultiSyncCollectorDevices,
)
from torchrl_devicefix.collectors.multi_resume import MultiCollectorResume, MultiSyncCollectorResume
from torchrl_devicefix.collectors.policy_moves import CollectorPolicyMoves
from torchrl_devicefix.collectors.resume import CollectorResume
from torchrl_devicefix.collectors.uncompiled import CollectorCompiledState, MultiCollectorCompiledState
from torchrl_devicefix.collectors.weight_targets import BaseCollectorWeightTargets
from torchrl_devicefix.collectors.weights import BaseCollectorWeights, CollectorWeights

_CollectorMeta: Any = type(stock.Collector)
_MultiCollectorMeta: Any = type(stock.MultiCollector)


class _ChoosesBackend(_CollectorMeta):
    """Upstream reads ``backend`` and its companions only for its own class."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls is not Collector:
            return super().__call__(*args, **kwargs)
        backend = kwargs.get("backend") or _get_service_backend()
        count, sync, options = (kwargs.get(name) for name in ("num_collectors", "sync", "backend_options"))
        backend = backend or ("direct" if count is None else "process")
        rest = {key: value for key, value in kwargs.items() if key not in (*cls._RESERVED_OPTIONS, "backend")}
        if backend == "direct" and count in (None, 1) and sync is None and not options:
            args, rest = cls._normalize_direct_env_fn(args, rest)
            return super().__call__(*args, **rest)
        valid_count = count is None or (type(count) is int and count > 0)
        if backend == "process" and valid_count and isinstance(sync, bool | None):
            args, rest, _ = cls._normalize_env_fns(args, dict(**rest, **(options or {})), count)
            cls._drop_inapplicable_defaults(stock.MultiCollector, rest)
            return MultiCollector(*args, sync=bool(sync), **rest)
        return stock.Collector(*args, **kwargs)  # a cluster back end, or an error


class _ChoosesSync(_MultiCollectorMeta):
    """Upstream would build its own classes, here and in the workers."""

    def __call__(cls, *args: Any, sync: bool | None = None, **kwargs: Any) -> Any:
        if cls is MultiCollector and sync is not None:
            return (MultiSyncCollector if sync else MultiAsyncCollector)(*args, **kwargs)
        if kwargs.get("collector_class") is None:
            kwargs["collector_class"] = Collector
        return super().__call__(*args, **kwargs)


class Collector(
    CollectorCompiledState,
    CollectorResume,
    CollectorPolicyMoves,
    CollectorFastRollout,
    CollectorDevices,
    CollectorWeights,
    BaseCollectorWeights,
    BaseCollectorWeightTargets,
    metaclass=_ChoosesBackend,
):
    """A ``torchrl.collectors.Collector`` that works across devices and resumes mid-episode."""


class MultiCollector(
    MultiCollectorCompiledState,
    MultiCollectorResume,
    MultiCollectorDevices,
    BaseCollectorWeights,
    BaseCollectorWeightTargets,
    metaclass=_ChoosesSync,
):
    """A ``torchrl.collectors.MultiCollector``; ``sync`` chooses between the two classes below."""


class MultiSyncCollector(MultiSyncCollectorResume, MultiSyncCollectorDevices, MultiCollector):
    """A ``torchrl.collectors.MultiSyncCollector`` that works across devices and resumes mid-episode."""


class MultiAsyncCollector(MultiAsyncCollectorDevices, MultiCollector):
    """A ``torchrl.collectors.MultiAsyncCollector`` that works across devices and can be saved while it runs."""


class AsyncCollector(stock.AsyncCollector, MultiAsyncCollector):
    """A ``torchrl.collectors.AsyncCollector`` that works across devices and can be saved while it runs."""
