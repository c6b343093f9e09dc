"""What a policy carries from step to step, and the streams of a worker that it draws from."""

import random

import numpy as np
import pytest
import torch
from tensordict import MetaData, TensorClass, UnbatchedTensor, tensorclass
from tensordict.nn import TensorDictModule
from torchrl.collectors import Collector, MultiSyncCollector
from torchrl.envs import GymEnv

from tests.envs.gym.helpers import stored


class Belief(TensorClass):
    centre: torch.Tensor
    name: str
    inner: object = None


def local_class():
    @tensorclass
    class Plan:
        steps: torch.Tensor

    return Plan(steps=torch.ones(2))


@pytest.mark.parametrize(
    "make",
    [
        lambda: Belief(centre=torch.ones(2), name="outer", inner=Belief(centre=torch.zeros(1), name="inner")),
        local_class,
        lambda: MetaData("plan"),
        lambda: MetaData[str]("plan"),
        lambda: UnbatchedTensor(torch.ones(2)),
    ],
)
def test_an_entry_keeps_its_type(make):
    memory, seen = make(), []

    def policy(data):
        seen.append(data.get("memory", None))
        return data.set("memory", memory).set("action", torch.zeros(1))

    options = {"frames_per_batch": 2, "trust_policy": True, "use_buffers": False}
    first, second = (Collector(GymEnv("Pendulum-v1"), policy, **options) for _ in range(2))
    first.next()
    before = seen[-1]
    second.load_state_dict(stored(first.state_dict()))
    seen.clear()
    second.next()
    assert type(seen[0]) is type(before) is type(memory)
    assert repr(seen[0]) == repr(before)


class Noisy(torch.nn.Linear):
    def forward(self, observation):
        return super().forward(observation) + np.random.normal() + random.random()


@pytest.mark.fixes("collectors.resume")
def test_a_worker_goes_on_with_its_python_and_numpy_streams(forked):
    policy = TensorDictModule(Noisy(3, 1), ["observation"], ["action"])
    collector = MultiSyncCollector([lambda: GymEnv("Pendulum-v1")], policy, frames_per_batch=4)
    try:
        collector.next()
        state, expected = collector.state_dict(), collector.next()["action"].clone()
        collector.load_state_dict(state)
        assert torch.equal(collector.next()["action"], expected)
    finally:
        collector.shutdown()


@pytest.mark.fixes("collectors.placement")
def test_what_a_function_carries_besides_tensors_survives_a_policy_device():
    seen = []

    def policy(data):
        seen.append(data.get("plan", None))
        return data.set("plan", MetaData("left")).set("action", torch.zeros(1))

    Collector(GymEnv("Pendulum-v1"), policy, frames_per_batch=2, trust_policy=True, policy_device="cpu").next()
    assert getattr(seen[-1], "data", None) == "left"
