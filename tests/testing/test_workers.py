"""The simulated device in worker processes."""

import functools

import pytest
import torch
from torch import nn
from torchrl.collectors import MultiAsyncCollector, MultiSyncCollector
from torchrl.data import Composite, LazyTensorStorage, Unbounded
from torchrl.envs import GymEnv, ParallelEnv, SerialEnv
from torchrl.modules import Actor

from torchrl_devicefix.testing import no_float64


def pendulum(device):
    return functools.partial(GymEnv, "Pendulum-v1", device=device)


def rollout(env, policy):
    env.set_seed(0)
    try:
        with torch.no_grad():
            return env.rollout(4, policy)
    finally:
        env.close()


def test_parallel_env_plays_the_episodes_of_the_cpu(accelerator):
    policy = Actor(nn.Linear(3, 1))
    expected = rollout(SerialEnv(1, pendulum("cpu")), policy)
    data = rollout(ParallelEnv(1, pendulum(accelerator.type), mp_start_method="spawn"), policy.to(accelerator))
    assert data.device == accelerator
    torch.testing.assert_close(data.cpu().to_dict(), expected.to_dict())


@pytest.mark.fixes("envs.device_index")
def test_a_device_named_without_an_index_equals_its_tensors(sim):
    env = SerialEnv(1, pendulum("sim"))
    holders = [env, Unbounded(device="sim"), Composite().to("sim"), LazyTensorStorage(1, device="sim")]
    assert {holder.device for holder in holders} == {env.reset()["observation"].device}


def test_the_cpu_and_an_absent_device_get_no_index():
    assert [str(Unbounded(device=name).device) for name in ("cpu", "meta")] == ["cpu", "meta"]
    assert torch.xpu.is_available() or Composite(device="xpu").device.index is None


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("collector_class", [MultiSyncCollector, MultiAsyncCollector])
@pytest.mark.usefixtures("served")
def test_collectors_follow_weight_updates(accelerator, collector_class):
    policy = Actor(nn.Linear(3, 1)).to(accelerator)
    collector = collector_class([pendulum(accelerator.type)], policy, frames_per_batch=4, device=accelerator.type)
    try:
        batches = iter(collector)
        for action in (0.25, 0.5):
            assert (next(batches)["action"] != action).all()
            nn.init.zeros_(policy.module.weight)
            nn.init.constant_(policy.module.bias, action)
            collector.update_policy_weights_()
            next(batches), next(batches)  # an asynchronous worker may have begun these
            batch = next(batches)
            assert batch["action"].device == accelerator
            assert (batch["action"] == action).all()
    finally:
        collector.shutdown()


def work(whole, part, connection):
    assert whole.untyped_storage() is part.untyped_storage()
    connection.recv()
    part += whole[0]
    with pytest.raises(TypeError, match="float64"):
        whole.double()


def test_a_worker_shares_memory_both_ways_and_inherits_the_options(sim):
    context = torch.multiprocessing.get_context("spawn")
    x = torch.zeros(3, device=sim)
    earlier_view, address = x[2:], x.data_ptr()
    ours, theirs = context.Pipe()
    worker = context.Process(target=work, args=(x, x[1:], theirs), daemon=True)
    with no_float64():
        worker.start()
    x[0] = 5
    ours.send("go")
    worker.join()
    assert (worker.exitcode, x.tolist(), earlier_view.tolist(), x.data_ptr()) == (0, [5, 5, 5], [5], address)
