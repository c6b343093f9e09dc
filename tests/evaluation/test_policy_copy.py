"""The copy of a policy that an evaluation runs."""

import threading

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import nn
from torchrl import modules
from torchrl.data import Bounded, OneHot
from torchrl.envs import ExplorationType, set_exploration_type

from tests.trainers.recorder.toys import Walk
from torchrl_devicefix.evaluation.policy_copy import copy_of, take_over

SPEC = Bounded(-1, 1, (2,))


def acting(network):
    return TensorDictModule(network, ["observation"], ["action"])


def gaussian():
    network = nn.Sequential(modules.MLP(3, 4, num_cells=[4]), NormalParamExtractor())
    head = TensorDictModule(network, ["observation"], ["loc", "scale"])
    return modules.ProbabilisticActor(head, ["loc", "scale"], spec=SPEC, distribution_class=modules.TanhNormal)


POLICIES = {
    "gaussian": gaussian,
    "greedy": lambda: TensorDictSequential(
        modules.QValueActor(nn.Linear(3, 2), spec=OneHot(2)), modules.EGreedyModule(OneHot(2))
    ),
    "ornstein": lambda: TensorDictSequential(acting(nn.Linear(3, 2)), modules.OrnsteinUhlenbeckProcessModule(SPEC)),
    "lstm": lambda: modules.LSTMModule(input_size=3, hidden_size=2, in_key="observation", out_key="action"),
    "agents": lambda: acting(modules.MultiAgentMLP(3, 2, 2, centralized=False, share_params=False, num_cells=[4])),
    "script": lambda: acting(torch.jit.script(nn.Linear(3, 2))),
    "noisy": lambda: acting(modules.NoisyLinear(3, 2)),
    "parametrized": lambda: acting(nn.utils.parametrizations.weight_norm(nn.Linear(3, 2))),
    "compiled": lambda: torch.compile(acting(nn.Linear(3, 2)), backend="eager"),
}


@set_exploration_type(ExplorationType.DETERMINISTIC)
@torch.no_grad()
def outputs(policy):
    step = policy(TensorDict(observation=torch.ones(2, 3), is_init=torch.ones(2, 1, dtype=torch.bool), batch_size=[2]))
    return step.get("action_value", step["action"])


@pytest.mark.parametrize("name", POLICIES)
def test_a_copy_stays_as_it_is_until_it_takes_over_a_later_one(name):
    policy = POLICIES[name]()
    first, before = copy_of(policy), outputs(policy)
    for parameter in policy.parameters():
        parameter.data.add_(0.5)
    assert torch.equal(outputs(first), before)
    memory = [parameter.data_ptr() for parameter in first.parameters()]
    take_over(first, copy_of(policy))
    assert torch.equal(outputs(first), outputs(policy))
    assert not torch.equal(outputs(policy), before)
    assert [parameter.data_ptr() for parameter in first.parameters()] == memory
    first.eval()
    assert all(module.training for module in policy.modules())


def test_it_takes_over_new_layers_and_settings():
    policy = acting(nn.Sequential(nn.Linear(3, 2), nn.LeakyReLU()))
    first = copy_of(policy)
    policy.module[0], policy.module[1].negative_slope = nn.Linear(3, 8), 0.5
    take_over(first, copy_of(policy))
    assert torch.equal(outputs(first), outputs(policy))


def test_what_cannot_be_copied_is_shared_and_the_rest_is_not():
    policy, log = acting(nn.Linear(3, 2)), []
    policy.model, policy.lock, policy.numbers = Walk(), threading.Lock(), (number for number in range(3))
    policy.history, policy.graph = {"last": np.zeros(2)}, policy.module.weight * 2
    policy.register_forward_hook(lambda *_: log.append(1))
    outputs(copied := copy_of(policy))
    assert (copied.model, copied.lock, copied.numbers, log) == (policy.model, policy.lock, policy.numbers, [1])
    copied.history["last"] += 1
    copied.graph.zero_()
    assert not policy.history["last"].any() and policy.graph.any()


@pytest.mark.parametrize("make", [threading.Event, threading.BoundedSemaphore, lambda: threading.Barrier(2)])
def test_signals_between_threads_are_shared(make):
    policy = acting(nn.Linear(3, 2))
    policy.signal = make()
    assert copy_of(policy).signal is policy.signal


GLOBAL_LAYER = nn.Linear(3, 2)


def test_a_function_that_names_a_layer_as_a_global_calls_the_copy():
    policy = acting(lambda x: GLOBAL_LAYER(x))
    policy.layer = GLOBAL_LAYER
    copied, before = copy_of(policy), outputs(policy)
    copied.layer.bias.data += 1
    torch.testing.assert_close(outputs(copied), before + 1)
    assert torch.equal(outputs(policy), before)
