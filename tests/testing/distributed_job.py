"""Two ranks on two GPUs: distributed_job.py RANK STORE. Training is compared with one process on the whole batch."""

import copy
import datetime
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.distributed import rpc
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

RANK, STORE = int(sys.argv[1]), sys.argv[2]
OTHER = None if RANK else subprocess.Popen([sys.executable, __file__, "1", STORE])


def mine(size=2):
    return torch.full((size,), RANK + 1.0, device="cuda")


def collectives(group):
    for reduction, expected in ((dist.ReduceOp.SUM, 3), (dist.ReduceOp.AVG, 1.5), (dist.ReduceOp.MAX, 2)):
        (result,) = dist.all_reduce(value := mine(), reduction, group, async_op=True).get_future().wait()
        assert result.is_cuda and result.tolist() == value.tolist() == [expected] * 2
    dist.broadcast(value := mine(), 1, group)
    assert value.tolist() == [2, 2]
    dist.reduce(value := mine(), 0, group=group)
    assert RANK or value.tolist() == [3, 3]
    dist.all_gather(parts := [mine(), mine()], mine(), group)
    dist.all_gather_into_tensor(whole := mine(4), mine(), group)
    assert torch.cat(parts).tolist() == whole.tolist() == [1, 1, 2, 2]
    dist.reduce_scatter_tensor(value, whole, group=group)
    assert value.tolist() == (2 * mine()).tolist()
    dist.all_to_all_single(value, mine(), group=group)
    assert value.tolist() == [1, 2]
    dist.gather(mine(), None if RANK else (parts := [mine(), mine()]), 0, group)
    dist.scatter(value, None if RANK else parts, 0, group)
    assert value.tolist() == mine().tolist()
    dist.all_gather_object(objects := [None, None], {"rank": RANK}, group)
    assert objects == [{"rank": 0}, {"rank": 1}]
    assert functional.all_reduce(mine(), "sum", group).tolist() == [3, 3]
    dist.barrier(group)


def messages():
    steps = [dist.P2POp(dist.isend, mine(), 1 - RANK), dist.P2POp(dist.irecv, value := mine(), 1 - RANK)]
    for work in dist.batch_isend_irecv(steps):
        work.wait()
    assert value.tolist() == [2 - RANK] * 2


def rules_of_nccl(gloo):
    dist.all_gather(uneven := [mine(1), mine(2)], mine(1 + RANK))
    dist.all_reduce(mean := 3 * mine(1).long(), dist.ReduceOp.AVG)
    assert torch.cat(uneven).tolist() == [1, 2, 2] and mean.item() == 4
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        dist.all_reduce(torch.ones(1))
    with pytest.raises(ValueError, match="contiguous"):
        dist.all_reduce(mine(4)[::2])
    with pytest.raises(dist.DistBackendError, match="Duplicate GPU"):
        dist.all_reduce(torch.ones(1, device="cuda:0"), group=dist.new_group())
    for device in ("cpu", "cuda:0"):
        dist.all_reduce(value := torch.ones(1, device=device), group=gloo)
        assert value.item() == 2


def training(wrap, *, norm=nn.Identity, tolerance=1e-5):
    torch.manual_seed(0)
    alone, batch = nn.Sequential(nn.Linear(3, 4, bias=False), norm(4), nn.Tanh(), nn.Linear(4, 2)), torch.randn(8, 3)
    shared = wrap(copy.deepcopy(alone).cuda())
    for model, data in ((alone, batch), (shared, batch.chunk(2)[RANK].cuda())):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            optimizer.zero_grad()
            model(data).square().mean().backward()
            optimizer.step()
    found = [value for name, value in shared.state_dict().items() if "unused" not in name]
    for expected, value in zip(alone.state_dict().values(), found, strict=True):
        assert_close(getattr(value, "full_tensor", value.detach)().cpu(), expected, atol=tolerance, rtol=0)


def with_an_unused_parameter(model):
    model.unused = nn.Parameter(mine())
    return DistributedDataParallel(model, find_unused_parameters=True)


def with_a_hook(model):
    model = DistributedDataParallel(model, gradient_as_bucket_view=True)
    model.register_comm_hook(None, fp16_compress_hook)
    return model


def sharded(model):
    fully_shard(model[0])
    return fully_shard(model)


def synchronized(model):
    return DistributedDataParallel(nn.SyncBatchNorm.convert_sync_batchnorm(model), device_ids=[RANK])


def describe_and_double(tensor):
    return tensor.device.index, 2 * tensor


def remote_calls():
    options = rpc.TensorPipeRpcBackendOptions(
        init_method=f"file://{STORE}.rpc", device_maps=None if RANK else {"rank1": {0: 1}}, _transports=["uv"]
    )
    rpc.init_rpc(f"rank{RANK}", rank=RANK, world_size=2, rpc_backend_options=options)
    if not RANK:
        index, doubled = rpc.rpc_sync("rank1", describe_and_double, (mine(),))
        assert (index, doubled.device.index, doubled.tolist()) == (1, 0, [2, 2])
        with pytest.raises(RuntimeError, match="no device map covers cuda:1"):
            rpc.rpc_sync("rank1", describe_and_double, (mine().to(1),))
    rpc.shutdown()


torch.cuda.set_device(RANK)
dist.init_process_group(
    "nccl", f"file://{STORE}", datetime.timedelta(minutes=2), 2, RANK, device_id=torch.device("cuda", RANK)
)
gloo = dist.new_group(backend="gloo")
assert dist.get_backend() == "nccl" and dist.is_nccl_available()
for group in (dist.group.WORLD, gloo):
    collectives(group)
    training(lambda model, group=group: DistributedDataParallel(model, process_group=group))
messages()
rules_of_nccl(gloo)
training(with_an_unused_parameter)
training(with_a_hook, tolerance=1e-3)
training(synchronized, norm=nn.BatchNorm1d)
training(sharded)
training(lambda model: torch.compile(DistributedDataParallel(model)))
dist.destroy_process_group()
remote_calls()
assert RANK or OTHER.wait() == 0
