"""``torch.distributed.rpc`` with device maps. TensorPipe carries the tensors on the host, and the maps apply here."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed import rpc

from torchrl_devicefix.testing.simulator import NotSimulatedError
from torchrl_devicefix.testing.simulator.cuda import stand_ins

#: By the peer's name, the device here that stands for each of its own. ``None`` until a group of fixed size has met.
_arrivals: dict[str, dict[torch.device, torch.device]] | None = None


def register() -> None:
    if rpc.is_available() and hasattr(rpc, "TensorPipeAgent"):
        stand_ins.wrap_function(rpc.backend_registry, "_tensorpipe_exchange_and_check_all_device_maps", _note_maps)
        reducers = rpc.internal._internal_rpc_pickler._dispatch_table
        reducers[torch.Tensor] = functools.partial(_reduce, reducers[torch.Tensor])


def _note_maps(stock: Callable[..., Any], name: str, count: int, for_requests: Any, *args: Any) -> tuple[Any, Any]:
    __tracebackhide__ = True
    global _arrivals
    for_replies, _ = stock(name, count, for_requests, *args)
    _arrivals = {}
    for peer, devices in (*for_requests.items(), *for_replies.items()):
        _arrivals.setdefault(peer, {}).update({theirs: ours for ours, theirs in devices.items()})
    return {}, []


def _reduce(stock: Callable[..., Any], tensor: torch.Tensor) -> Any:
    __tracebackhide__ = True
    if not tensor.is_cuda:
        return stock(tensor)
    if _arrivals is None:
        raise NotSimulatedError("Device tensors cannot be simulated in an RPC group without a world_size.")
    if not any(tensor.device in devices.values() for devices in _arrivals.values()):
        raise _unmapped(tensor.device)
    return _arrive, (tensor.cpu(), rpc.get_worker_info().name, tensor.device)


def _arrive(host: torch.Tensor, sender: str, device: torch.device) -> torch.Tensor:
    if (target := (_arrivals or {}).get(sender, {}).get(device)) is None:
        raise _unmapped(device)
    return host.to(target)


def _unmapped(device: torch.device) -> RuntimeError:
    return RuntimeError(
        f"TensorPipe RPC backend only supports CPU tensors by default, and no device map covers {device}. Move the "
        "tensor to the CPU, or call `set_device_map` on `TensorPipeRpcBackendOptions`."
    )
