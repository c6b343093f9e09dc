"""``check_loss`` on a user's own loss: it passes a sound one, and names the fault of a broken one."""

import random

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictParams
from torch import nn
from torchrl.objectives import DQNLoss, LossModule
from torchrl.objectives.utils import _vmap_func

from tests.objectives import zoo
from torchrl_devicefix.testing import ContractError
from torchrl_devicefix.testing.losses import check_loss

BATCH = zoo.batch_for("DDPGLoss")


class TwinCritics(LossModule):
    actor: TensorDictModule
    actor_params: TensorDictParams
    target_actor_params: TensorDictParams
    critic: TensorDictModule
    critic_params: TensorDictParams
    target_critic_params: TensorDictParams

    def __init__(self):
        super().__init__()
        trunk = zoo.trunk()
        self.convert_to_functional(zoo.actor(trunk), "actor")
        self.convert_to_functional(zoo.critic(trunk), "critic", 2, True, list(self.actor.parameters()))
        self.critics = _vmap_func(self.critic, (None, 0))
        self.register_buffer("gamma", torch.tensor(0.999))

    def penalty(self, action):
        return (action + torch.randn_like(action)).square().mean()

    def forward(self, batch):
        with self.actor_params.to_module(self.actor):
            batch = self.actor(batch.select("observation"))
        online, target = (
            self.critics(batch, params)["state_action_value"]
            for params in (self.critic_params, self.target_critic_params)
        )
        return TensorDict(loss=(online - self.gamma * target + 1).square().mean() + self.penalty(batch["action"]))


class WithAttribute(TwinCritics):
    def __init__(self):
        super().__init__()
        self.weights = torch.ones(zoo.ACT)

    def penalty(self, action):
        return (self.weights * action).mean()


class WithUnsavedState(TwinCritics):
    calls = 0

    def penalty(self, action):
        self.calls += 1
        return self.calls * action.mean()


@pytest.mark.fixes("losses.move", "losses.load", "losses.copy", match=r"critic_params\.\S+ is untied from actor")
def test_a_users_own_loss_keeps_the_contract(accelerator):
    check_loss(TwinCritics, BATCH, accelerator)


def test_a_tensor_that_stays_behind_is_named(accelerator):
    with pytest.raises(
        ContractError, match=r"(?s)1 of 2.*move.fresh.*test_check_loss.py:\d+.*weights is on cpu"
    ) as caught:
        check_loss(WithAttribute, BATCH, accelerator, only=["move.fresh", "copy.pickle", "cast.float64"], skip="copy")
    assert isinstance(caught.value.__cause__, RuntimeError)


class WithContainers(TwinCritics):
    def __init__(self):
        super().__init__()
        self.heads = [torch.nn.Linear(zoo.ACT, 1)]
        self.prior = torch.distributions.Normal(torch.zeros(zoo.ACT), 1)

    def penalty(self, action):
        return self.heads[0](self.prior.log_prob(action)).mean()


def test_tensors_inside_lists_and_plain_objects_are_named(accelerator):
    with pytest.raises(ContractError) as caught:
        check_loss(WithContainers, BATCH, accelerator, only="move.fresh")
    caught.match(r"heads\[0\].weight is on cpu.*register its module")
    caught.match("prior.loc is on cpu")


def test_python_and_numpy_may_draw_numbers(accelerator):
    class Noisy(TwinCritics):
        def penalty(self, action):
            return action.square().mean() * (random.random() + np.random.rand())

    before = random.getstate(), np.random.get_state()[1].tolist()
    check_loss(Noisy, BATCH, accelerator, only="move.used")
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before


@pytest.mark.parametrize("key", ["td_loss", "objective"])
def test_the_backward_pass_runs_whatever_the_output_is_called(accelerator, key):
    class BadBackward(TwinCritics):
        def forward(self, batch):
            value = super().forward(batch)["loss"]
            value.register_hook(lambda grad: (grad * torch.ones(2)).mean())
            return TensorDict({key: value})

    with pytest.raises(ContractError, match="same device"):
        check_loss(BadBackward, BATCH, accelerator, only="move.fresh")


def test_wrong_numbers_are_found(accelerator):
    with pytest.raises(ContractError, match=r"load.resume:\s+output\['loss'\] differs"):
        check_loss(WithUnsavedState, BATCH, accelerator, only="load.resume")


def test_the_random_stream_and_the_batch_are_left_alone(sim):
    state, batch = torch.get_rng_state(), BATCH.clone()
    check_loss(zoo.factory("TD3BCLoss"), batch, only="move.fresh")
    assert torch.equal(torch.get_rng_state(), state)
    assert (batch == BATCH).all()


def test_bad_arguments_are_explained(accelerator):
    loss = TwinCritics()
    for error, message, args, kwargs in [
        (TypeError, "function that builds", (loss, BATCH), {}),
        (TypeError, "must be a tensordict", (TwinCritics, {}), {}),
        (TypeError, "must return a LossModule", (zoo.actor, BATCH), {}),
        (ValueError, "new networks each time", (lambda: loss, BATCH), {}),
        (ValueError, "on the CPU", (lambda: TwinCritics().to(accelerator), BATCH), {}),
        (ValueError, "lazy networks", (lambda: DQNLoss(zoo.greedy(torch.nn.LazyLinear(2))), BATCH), {}),
        (ValueError, "no scenario named 'moves'", (TwinCritics, BATCH), {"only": "moves"}),
        (ValueError, "no scenario to run", (TwinCritics, BATCH), {"only": "move", "skip": "move"}),
    ]:
        with pytest.raises(error, match=message):
            check_loss(*args, accelerator, **kwargs)


class Distils(LossModule):
    """``fault`` chooses what it does wrong."""

    student: nn.Module
    student_params: object
    target_student_params: object

    def __init__(self, fault=None):
        super().__init__()
        self.fault, self.teacher = fault, nn.Linear(zoo.OBS, 1)
        self.convert_to_functional(zoo.value(), "student", create_target_params=True)
        vars(self)["borrowed"] = nn.Linear(zoo.OBS, 1)

    def forward(self, batch):
        with torch.set_grad_enabled(self.fault == "leaks"):
            goal = self.teacher(batch["observation"]) + self.borrowed(batch["observation"])
        guess = self.student(batch)["state_value"]
        return TensorDict(loss=(guess - goal).square().mean())


def learning_of(fault, **options):
    check_loss(lambda: Distils(fault), zoo.batch_for("DQNLoss"), only="learn", **options)


def test_a_weight_without_a_gradient_is_named_unless_it_is_untrained():
    with pytest.raises(ContractError, match=r"(?s)learn.gradients.*teacher.weight gets no gradient"):
        learning_of(None)
    learning_of(None, untrained="teacher")
    with pytest.raises(ValueError, match="'teach'"):
        learning_of(None, untrained=["teach"])


def test_a_gradient_that_leaks_is_named():
    with pytest.raises(ContractError, match=r"teacher.bias gets a gradient, but is named") as caught:
        learning_of("leaks", untrained="teacher")
    assert "borrowed.weight gets a gradient, but is not among" in str(caught.value)


def test_a_target_that_does_not_follow_is_named():
    def make_loss():
        loss = Distils()
        targets = loss.target_student_params["module", "0"]
        targets["bias"].data = targets["weight"].data[0, :1]  # two targets in one place cannot both arrive
        return loss

    with pytest.raises(ContractError, match=r"target_student_params.module.0.(weight|bias) does not follow"):
        check_loss(make_loss, zoo.batch_for("DQNLoss"), only="learn.targets")


def test_learning_alone_needs_no_second_device(monkeypatch):
    monkeypatch.delattr("torchrl_devicefix.testing.losses.simulated_device")
    learning_of(None, untrained="teacher")
    with pytest.raises(ContractError, match="no gradient"):
        learning_of(None)
