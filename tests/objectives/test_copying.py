import copy
import io
import pickle

import cloudpickle
import pytest
import torch
from torch import nn
from torchrl.modules import MultiAgentMLP
from torchrl.objectives import DQNLoss, LossModule
from torchrl.objectives.utils import _vmap_func

from tests.objectives import zoo
from tests.stock import stock_torchrl
from torchrl_devicefix.objectives.ties import aliases, broken_ties
from torchrl_devicefix.testing.loss_trial import Trial
from torchrl_devicefix.testing.losses import check_loss

pytestmark = pytest.mark.filterwarnings("ignore:No target network updater")


def through_torch_save(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


COPIES = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda value: pickle.loads(pickle.dumps(value)),
    "cloudpickle": lambda value: pickle.loads(cloudpickle.dumps(value)),
    "torch.save": through_torch_save,
}


@pytest.mark.fixes("losses.copy", match="untied|Can't pickle")
@pytest.mark.parametrize(("name", "scenario"), [("DDPGLoss", "copy.deepcopy"), ("TD3BCLoss", "copy.pickle")])
def test_copies_train_like_the_original(name, scenario, accelerator):
    check_loss(zoo.factory(name), zoo.batch_for(name), accelerator, only=scenario)


@pytest.mark.parametrize("how", COPIES)
@pytest.mark.parametrize("name", ["SACLoss", "QMixerLoss"])
def test_a_network_that_is_copied_before_its_loss_stays_tied_to_it(name, how):
    loss = zoo.factory(name)()
    role = "actor_network" if name == "SACLoss" else "local_value_network"
    network, twin = COPIES[how]((getattr(loss, role), loss))
    assert network is getattr(twin, role) and broken_ties(twin) == []
    assert set(network.parameters()) <= set(twin.parameters())
    assert set(twin.parameters()).isdisjoint(loss.parameters())


@pytest.mark.parametrize("how", COPIES)
def test_the_vmap_callers_of_a_copy_use_its_own_network(how):
    loss = zoo.factory("IQLLoss")()
    twin = COPIES[how](loss)
    loss.qvalue_network.forward = None
    assert twin(zoo.batch_for("IQLLoss"))["loss_qvalue"].isfinite()


@pytest.mark.parametrize("how", COPIES)
def test_a_lazy_loss_is_copied_before_it_has_run(how):
    twin = COPIES[how](DQNLoss(zoo.greedy(nn.LazyLinear(zoo.ACT)), action_space="one-hot"))
    assert twin(zoo.batch_for("DQNLoss"))["loss"].isfinite()
    assert (twin.target_value_network_params == twin.value_network_params.data).all()


@pytest.mark.parametrize("how", COPIES)
def test_lazy_buffers_are_copied_as_buffers(how, accelerator):
    loss = DQNLoss(zoo.greedy(nn.Sequential(nn.LazyBatchNorm1d(), nn.LazyLinear(zoo.ACT))), action_space="one-hot")
    twin = COPIES[how](loss.to(accelerator))
    for each in (twin, loss):
        assert any(map(nn.parameter.is_lazy, each.value_network.buffers()))
        assert each(zoo.batch_for("DQNLoss").to(accelerator))["loss"].isfinite()
    assert list(map(type, twin.value_network.buffers())) == list(map(type, loss.value_network.buffers()))
    assert broken_ties(twin) == []


@pytest.mark.parametrize("how", COPIES)
def test_a_loss_is_copied_on_the_meta_device(how):
    loss = zoo.factory("SACLoss")()
    loss.make_value_estimator(gamma=0.5)
    twin = COPIES[how](loss.to("meta")).to_empty(device="cpu")
    assert twin.value_estimator.gamma == 0.5 and broken_ties(twin) == []


@pytest.mark.parametrize("how", ["deepcopy", "pickle"])
def test_an_alias_of_the_users_own_stays_one(how):
    loss = LossModule()
    loss.layer = nn.Linear(2, 2)
    loss.frozen = loss.layer.weight.detach()
    twin = COPIES[how](loss).double()
    assert aliases(twin.frozen, twin.layer.weight) and not aliases(twin.frozen, loss.frozen)


def test_a_lambda_over_the_loss_follows_a_deep_copy():
    loss = LossModule()
    loss.owner = lambda: loss
    twin = copy.deepcopy(loss)
    assert twin.owner() is twin and loss.owner() is loss


def test_a_shallow_copy_shares_everything():
    loss = zoo.factory("SACLoss")()
    twin = copy.copy(loss)
    assert twin is not loss and twin.qvalue_network_params is loss.qvalue_network_params


@pytest.mark.parametrize("name", ["SACLoss", "IQLLoss", "FQLLoss"])
def test_a_pickle_needs_no_plugin_and_keeps_its_ties_without_it(name):
    trial = Trial(zoo.factory(name), zoo.batch_for(name)).update()
    data = pickle.dumps(trial.loss)
    assert b"devicefix" not in data
    expected = trial.forward()
    with stock_torchrl():
        trial.loss = pickle.loads(data)
        torch.testing.assert_close(trial.forward(), expected)
    assert broken_ties(trial.loss) == []


def test_a_pickle_from_stock_gets_its_ties_back():
    with stock_torchrl():
        data = pickle.dumps(zoo.factory("DDPGLoss")())
        assert broken_ties(pickle.loads(data))
    assert broken_ties(pickle.loads(data)) == []


@pytest.mark.parametrize("how", ["deepcopy", "pickle"])
def test_a_lazy_team_keeps_its_members_and_its_place(how, accelerator):
    loss = LossModule()
    loss.team = MultiAgentMLP(None, 1, zoo.AGENTS, centralized=False, share_params=False, depth=0)
    twin = COPIES[how](loss.to(accelerator))
    assert twin.team(torch.ones(zoo.AGENTS, zoo.OBS, device=accelerator)).shape == (zoo.AGENTS, 1)


class CallersInADict(LossModule):
    critic: nn.Module
    critic_params: nn.Module
    target_critic_params: nn.Module

    def __init__(self):
        super().__init__()
        self.convert_to_functional(zoo.critic(), "critic", expand_dim=2)
        self.callers = {"critic": _vmap_func(self.critic, (None, 0))}


@pytest.mark.fixes("losses.copy", raises=(AssertionError, AttributeError, pickle.PicklingError))
@pytest.mark.parametrize("how", ["deepcopy", "pickle"])
def test_callers_in_a_container_use_the_copys_network(how):
    twin, calls = COPIES[how](CallersInADict()), []
    twin.critic.register_forward_hook(lambda *_: calls.append(1))
    twin.callers["critic"](zoo.batch_for("SACLoss"), twin.critic_params)
    assert calls


@pytest.mark.fixes("losses.copy")
def test_a_vmapped_method_follows_a_deep_copy():
    class Mapped(LossModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Linear(2, 2)
            self.mapped = torch.vmap(self.one)

        def one(self, row):
            return self.net(row)

    twin, rows = copy.deepcopy(Mapped()), torch.ones(3, 2)
    nn.init.zeros_(twin.net.weight)
    torch.testing.assert_close(twin.mapped(rows), twin.net(rows))
