"""What is on the CPU beside a run on CUDA."""

import functools

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import CudaGraphModule, TensorDictModule, TensorDictSequential
from torchrl.collectors import MultiSyncCollector
from torchrl.data import Categorical
from torchrl.envs import GymEnv
from torchrl.modules import Actor, EGreedyModule


def test_a_graph_does_not_freeze_an_epsilon_that_is_on_the_cpu():
    explore = CudaGraphModule(EGreedyModule(Categorical(2, device="cuda")))
    data = TensorDict(action=torch.tensor(0), device="cuda")
    explore(data)
    with pytest.raises(RuntimeError, match="exploration module on the CPU cannot be captured"):
        explore(data)


def has_started(observation):
    return torch.full((1,), torch.cuda.is_initialized())


def test_a_worker_on_the_cpu_leaves_cuda_alone():
    make_env = functools.partial(GymEnv, "Pendulum-v1", device="cpu")
    actor = Actor(torch.nn.Linear(3, 1), spec=make_env().action_spec, safe=True)
    policy = TensorDictSequential(actor, TensorDictModule(has_started, ["observation"], ["started"])).cuda()
    collector = MultiSyncCollector([make_env], policy, frames_per_batch=2, total_frames=2, device="cpu")
    try:
        assert not next(iter(collector))["started"].any()
    finally:
        collector.shutdown()
