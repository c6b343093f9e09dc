"""The copy of a policy that an evaluation runs while training uses the original."""

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import nn
from torchrl import modules
from torchrl.data import Bounded, OneHot
from torchrl.envs import ExplorationType, set_exploration_type

from tests.trainers.recorder.toys import Walk
from torchrl_devicefix.evaluation.twin import Twin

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
def test_a_twin_stays_as_it_is_until_it_follows(name):
    policy = POLICIES[name]()
    twin, before = Twin(policy), outputs(policy)
    assert twin.is_separate()
    for parameter in policy.parameters():
        parameter.data.add_(0.5)
    assert torch.equal(outputs(twin.policy), before)
    twin.follow()
    assert torch.equal(outputs(twin.policy), outputs(policy))
    assert not torch.equal(outputs(policy), before)
    twin.policy.eval()
    assert all(module.training for module in policy.modules())


def test_it_follows_new_layers_and_settings():
    policy = acting(nn.Sequential(nn.Linear(3, 2), nn.LeakyReLU()))
    twin = Twin(policy)
    policy.module[0], policy.module[1].negative_slope = nn.Linear(3, 8), 0.5
    twin.follow()
    assert torch.equal(outputs(twin.policy), outputs(policy))


def test_torchscript_is_not_separate_and_a_planners_env_stays_open():
    assert not Twin(acting(torch.jit.script(nn.Linear(3, 2)))).is_separate()
    policy = acting(nn.Linear(3, 2))
    policy.model = Walk()
    assert Twin(policy).policy.model is policy.model
