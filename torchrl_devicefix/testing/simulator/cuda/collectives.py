"""Collectives on device tensors: gloo carries the same bytes on the host, under the rules of the group's backend."""

from __future__ import annotations

import functools
import socket
import warnings
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _create_work_from_future  # type: ignore[attr-defined]
from torch.distributed import distributed_c10d as c10d
from torch.utils._pytree import tree_leaves, tree_map_only

from torchrl_devicefix.devices.backends import CPU
from torchrl_devicefix.testing.simulator import NotSimulatedError, capture, memory, tally
from torchrl_devicefix.testing.simulator.cuda import runtime

_PEER_OF = {"send": "dst", "recv_": "src", "recv_any_source_": None}
# NCCL looks only at the number of their elements, and gloo at their shapes.
_OF_FLAT_BUFFERS = (
    "_allgather_base_",
    "_reduce_scatter_base_",
    "allgather_into_tensor_coalesced_",
    "reduce_scatter_tensor_coalesced_",
)
_NOT_IN_NCCL = ("BAND", "BOR", "BXOR")
#: For each NCCL group, the ranks that are known to be on another GPU than this one.
_checked: weakref.WeakKeyDictionary[dist.ProcessGroup, set[int]] = weakref.WeakKeyDictionary()


def register() -> torch.library.Library:
    library = torch.library.Library("c10d", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that kernels are overridden
        for name in torch._C._dispatch_get_registrations_for_dispatch_key("PrivateUse1"):  # type: ignore[arg-type]
            if name.startswith("c10d::"):
                op = getattr(torch.ops.c10d, name.removeprefix("c10d::")).default
                library.impl(op, functools.partial(_run, op), "PrivateUse1")
    return library


def _run(op: torch._ops.OpOverload, /, *args: Any) -> Any:
    __tracebackhide__ = True
    name = op.overloadpacket.__name__
    named = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False))
    group = dist.ProcessGroup.unbox(named["process_group"])
    tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
    with torch._C.DisableTorchFunction():
        if len(devices := {str(tensor.device) for tensor in tensors}) > 1:
            raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got {sorted(devices)}")
        backend = group._get_backend(torch.device("cuda"))
        if not isinstance(backend, dist.ProcessGroupGloo):
            raise NotSimulatedError(f"The backend {backend.name()!r} cannot be simulated. Use 'nccl' or 'gloo'.")
        if is_nccl := "cuda:nccl" in c10d._world.pg_backend_config.get(group, ""):
            _check_for_nccl(name, named, tensors)
            _check_one_rank_a_gpu(name, named, group, tensors[0].device)
        elif name in _PEER_OF:
            warnings.warn(
                "gloo sends and receives only CPU tensors, so this may fail on a GPU. Use 'nccl', or move the tensor.",
                stacklevel=2,
            )
        tally.count(tally.OPERATORS)
        on_host = dist.ProcessGroup(group.rank(), group.size())  # type: ignore[call-arg, arg-type]
        on_host._register_backend(CPU, dist.ProcessGroup.BackendType.GLOO, backend)
        named["process_group"] = on_host.boxed()
        if name in _PEER_OF or name == "barrier":  # these may be polled, and have no result
            return op(**tree_map_only(torch.Tensor, memory.to_host, named))
        launch = functools.partial(_carry, op, is_nccl)
        if graph := capture.current():
            graph.record(launch, (), named, tensors)
        else:
            launch(**named)
    # gloo's own work would give host tensors as its result.
    future: torch.futures.Future[Any] = torch.futures.Future()
    future.set_result(tree_leaves(args[0]))
    work = _create_work_from_future(future).boxed()
    return (args[0], work) if len(op._schema.returns) == 2 else work


def _carry(op: torch._ops.OpOverload, is_nccl: bool, /, **named: Any) -> None:
    __tracebackhide__ = True
    if _reduction(named) == "PREMUL_SUM":  # the dispatcher does not hand over its factor
        raise NotSimulatedError("ReduceOp.PREMUL_SUM cannot be simulated: it needs a real GPU.")
    name, named = op.overloadpacket.__name__, tree_map_only(torch.Tensor, memory.to_host, named)
    if is_nccl and name in _OF_FLAT_BUFFERS:
        named = tree_map_only(torch.Tensor, lambda tensor: tensor.as_strided((tensor.numel(),), (1,)), named)
    if is_nccl and name == "allgather_" and len({part.shape for part in named["output_tensors"][0]}) > 1:
        group = dist.ProcessGroup.unbox(named["process_group"])  # gloo gathers only parts of one size
        for rank, part in enumerate(named["output_tensors"][0]):
            group.broadcast(part.copy_(named["input_tensors"][0]) if rank == group.rank() else part, rank).wait()
        return
    outputs = tree_leaves(next(iter(named.values())))
    if is_whole_mean := is_nccl and _reduction(named) == "AVG" and _is_whole(outputs[0]):
        named = tree_map_only(torch.Tensor, torch.Tensor.double, named)  # gloo averages only floats
    result = op(**named)
    dist.Work.unbox(result[1] if isinstance(result, tuple) else result).wait()
    if is_whole_mean:
        for output, mean in zip(outputs, tree_leaves(next(iter(named.values()))), strict=True):
            output.copy_(mean)


def _is_whole(tensor: torch.Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())


def _reduction(named: dict[str, Any]) -> str | None:
    return dist.ReduceOp.RedOpType(named["reduce_op"].op()).name if "reduce_op" in named else None


def _check_for_nccl(name: str, named: dict[str, Any], tensors: list[torch.Tensor]) -> None:
    if (kind := _reduction(named)) in _NOT_IN_NCCL:
        raise ValueError(f"Cannot use ReduceOp.{kind} with NCCL")
    if name == "recv_any_source_":
        raise RuntimeError("ProcessGroupNCCL does not support recvAnysource")
    for tensor in tensors:
        if tensor.is_sparse:
            raise ValueError("Tensors must be CUDA and dense")
        if tensor.dtype == torch.int16:
            raise TypeError("Input tensor data type is not supported for NCCL process group: Short")
    # The lists of a gather or a scatter are copied through a flat buffer.
    direct = [tensor for value in named.values() if not _is_list_of_lists(value) for tensor in tree_leaves(value)]
    for tensor in direct:
        if isinstance(tensor, torch.Tensor) and not torch.ops.aten.is_non_overlapping_and_dense(tensor):
            raise ValueError("Tensors must be contiguous")


def _is_list_of_lists(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(item, list) for item in value)


def _check_one_rank_a_gpu(name: str, named: dict[str, Any], group: dist.ProcessGroup, device: torch.device) -> None:
    """The ranks compare their GPUs when they first meet, as NCCL does when it builds a communicator."""
    __tracebackhide__ = True
    if name == "barrier" and runtime.device_count() > 1:  # NCCL picks a GPU by the rank for it
        return
    rank, store = group.rank(), group.get_group_store()
    known = _checked.setdefault(group, {rank})
    if not (peers := set([named[_PEER_OF[name] or ""]] if name in _PEER_OF else range(group.size())) - known):
        return
    own = f"{runtime.physical_index(device.index)} of {socket.gethostname()}"
    store.set(f"simulated_gpu/{rank}", own)
    for peer in sorted(peers):
        if store.get(f"simulated_gpu/{peer}").decode() == own:
            raise dist.DistBackendError(
                f"NCCL error: invalid usage. Duplicate GPU detected : rank {rank} and rank {peer} both on CUDA device "
                f"{own}. Give each rank a GPU of its own; `run --sim --gpus N` poses as N."
            )
    known |= peers
