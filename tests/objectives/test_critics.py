"""Recurrent, normalised and partly frozen critics."""

import pickle

import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torchrl import modules
from torchrl.objectives import ClipPPOLoss, SACLoss, TD3Loss, hold_out_net
from torchrl.objectives.value import GAE, TD0Estimator, TD1Estimator, TDLambdaEstimator

from tests.objectives import layers, zoo
from tests.stock import stock_torchrl

pytestmark = pytest.mark.filterwarnings("ignore")
KEYS = {"in_key": "observation", "out_key": "hidden"}
TRUNKS = {
    "lstm": lambda: modules.LSTMModule(zoo.OBS, zoo.OBS, **KEYS),
    "gru in python": lambda: modules.GRUModule(zoo.OBS, zoo.OBS, python_based=True, **KEYS),
    "cell": lambda: zoo.Module(Cell(zoo.OBS, zoo.OBS), ["observation"], ["hidden"]),
    "batch norm": lambda: zoo.Module(layers.OverRows(nn.BatchNorm1d(zoo.OBS)), ["observation"], ["hidden"]),
}
ESTIMATORS = [(GAE, {"lmbda": 0.9}), (TDLambdaEstimator, {"lmbda": 0.9}), (TD0Estimator, {}), (TD1Estimator, {})]
REFUSALS = {"raises": RuntimeError, "match": "vmap|Batching rule|batched tensor"}


class Cell(nn.LSTMCell):
    def forward(self, x):
        return super().forward(x.flatten(0, -2))[0].reshape(x.shape)


def episodes():
    torch.manual_seed(1)
    starts = torch.tensor([[1, 0, 1, 0], [1, 0, 0, 0]]).bool()[..., None]
    ends = starts.roll(-1, 1)
    after = {"observation": torch.randn(2, 4, zoo.OBS), "reward": torch.randn(2, 4, 1), "done": ends}
    after |= {"terminated": ends, "is_init": torch.zeros_like(starts)}
    step = {"observation": torch.randn(2, 4, zoo.OBS), "action": torch.rand(2, 4, zoo.ACT), "is_init": starts}
    return TensorDict({**step, "action_log_prob": -torch.ones(2, 4), "next": after}, [2, 4])


def critic(trunk, make=zoo.value):
    torch.manual_seed(0)
    network = make(TRUNKS[trunk]())
    network[1].module[1] = nn.Identity()  # the zoo's layer keeps statistics only outside vmap
    return network


@pytest.mark.fixes("losses.vmap", **REFUSALS)
@pytest.mark.parametrize("trunk", TRUNKS)
def test_estimators_give_what_they_give_without_vmap(trunk):
    for kind, options in ESTIMATORS:
        default = kind(gamma=0.9, value_network=critic(trunk), **options)
        looped = kind(gamma=0.9, value_network=critic(trunk), deactivate_vmap=True, **options)
        with modules.set_recurrent_mode(True):
            assert torch.equal(default(episodes())["advantage"], looped(episodes())["advantage"])
        assert not default.deactivate_vmap


@pytest.mark.fixes("losses.vmap", **REFUSALS)
@pytest.mark.parametrize("trunk", ["lstm", "gru in python"])
def test_losses_give_what_they_give_without_vmap(trunk):
    def td3(**options):
        return TD3Loss(critic(trunk, zoo.actor), critic(trunk, zoo.critic), bounds=(-1, 1), **options)

    expected = td3(deactivate_vmap=True)(episodes())
    assert (td3()(episodes()) == expected).all()
    assert (pickle.loads(pickle.dumps(td3()))(episodes()) == expected).all()
    assert layers.total(ClipPPOLoss(zoo.policy(), critic(trunk))(episodes())).isfinite()


def test_a_recurrent_critic_that_vmap_can_run_is_as_on_stock():
    def outputs():
        network = critic("gru in python", zoo.critic)
        loss = SACLoss(zoo.policy(), network)
        advantages = GAE(gamma=0.9, lmbda=0.9, value_network=critic("gru in python"))(episodes())["advantage"]
        return torch.stack([loss(episodes())["loss_qvalue"], advantages.sum()])

    ours = outputs()
    with stock_torchrl():
        assert torch.equal(ours, outputs())


def partly_frozen(index):
    network = nn.Sequential(nn.Linear(zoo.OBS, zoo.OBS), nn.Linear(zoo.OBS, 1))
    network[index].requires_grad_(False)
    return network


@pytest.mark.fixes("losses.frozen")
@pytest.mark.parametrize("index", [0, 1])
def test_a_partly_frozen_network_is_held_out_and_stays_partly_frozen(index):
    network = partly_frozen(index)
    with hold_out_net(network):
        assert not network(torch.ones(zoo.OBS)).requires_grad
    GAE(gamma=0.9, lmbda=0.9, value_network=modules.ValueOperator(network))(episodes())
    assert [layer.weight.requires_grad for layer in network] == [index == 1, index == 0]


def test_holding_out_compiles():
    network = partly_frozen(0)

    @torch.compile(backend="eager", fullgraph=True)
    def held_out(x):
        with hold_out_net(network):
            return network(x)

    assert not held_out(torch.ones(zoo.OBS)).requires_grad
    assert [layer.weight.requires_grad for layer in network] == [False, True]


@pytest.mark.fixes("losses.frozen")
def test_every_member_of_an_ensemble_has_the_pretrained_encoder():
    encoder = zoo.Module(layers.frozen(zoo.OBS), ["observation"], ["hidden"])
    loss = SACLoss(zoo.policy(), zoo.critic(encoder))
    for params in (loss.qvalue_network_params, loss.target_qvalue_network_params):
        members = params["module", "0", "module", "weight"]
        assert (members == encoder.module.weight).all() and not members.requires_grad


def test_an_ensemble_of_multi_agent_critics_keeps_a_frozen_weight_too():
    team = zoo.team_net(1, share=False)
    frozen = team.params["0", "bias"].requires_grad_(False)
    loss = SACLoss(zoo.policy(), zoo.Module(team, ["observation"], ["state_action_value"])).apply(modules.reset_noise)
    members = loss.qvalue_network_params["module", "params", "0"]
    assert (members["bias"] == frozen).all() and not members["bias"].requires_grad and members["weight"].requires_grad
