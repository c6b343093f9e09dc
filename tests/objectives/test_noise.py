"""``apply`` on a loss, and the noise of its networks."""

import threading
from collections import Counter

import pytest
import torch
from torch import nn
from torchrl.modules import NoisyLinear, reset_noise
from torchrl.objectives import DQNLoss, PPOLoss, SACLoss, SoftUpdate
from torchrl.objectives.value import GAE

from tests.objectives import layers, zoo
from tests.stock import stock_torchrl

pytestmark = pytest.mark.filterwarnings("ignore")


def noises(loss):
    """Each draw that the loss holds. An ensemble has one for each member."""
    held = [value for key, value in loss.state_dict().items() if key.endswith("weight_epsilon")]
    return [draw.clone() for value in held for draw in value.reshape(-1, *value.shape[-2:])]


@pytest.mark.fixes("losses.apply", "losses.noise")
@pytest.mark.parametrize("name", ["DQNLoss", "TD3BCLoss", "TD3Loss", "SACLoss", "A2CLoss", "DDPGLoss"])
def test_a_reset_reaches_every_network_member_and_target(name):
    loss = layers.build(name, "noisy")
    before = noises(loss)
    assert loss.apply(reset_noise) is loss
    assert not any(map(torch.equal, before, noises(loss)))


@pytest.mark.fixes("losses.noise")
def test_a_reset_of_the_network_gives_members_and_targets_draws_of_their_own():
    loss = layers.build("TQCLoss", "noisy")
    before = noises(loss)
    nn.ModuleList([loss.actor_network, loss.qvalue_network]).apply(reset_noise)
    draws = [draw.sum().item() for draw in before + noises(loss)]
    assert len(set(draws[len(before) :]) - set(draws[: len(before)])) == len(before)


def test_an_update_leaves_the_noise_of_a_target_alone():
    loss = layers.build("DQNLoss", "noisy")
    updater = SoftUpdate(loss, tau=0.5)
    before = noises(loss.apply(reset_noise))
    updater.step()
    assert all(map(torch.equal, before, noises(loss)))


def test_noise_may_be_reset_before_the_backward_pass():
    loss = layers.build("DQNLoss", "noisy")
    output = loss(zoo.batch_for("DQNLoss"))["loss"]
    loss.apply(reset_noise)
    output.backward()
    assert all(weight.grad is not None for weight in loss.parameters())


def test_there_is_no_noise_in_eval_mode_on_another_thread_or_after_an_error():
    layer, seen = NoisyLinear(zoo.OBS, zoo.ACT), []

    def look(*_):
        thread = threading.Thread(target=lambda: seen.append(layer.weight is layer.weight_mu))
        thread.start()
        thread.join()

    loss, batch = DQNLoss(zoo.greedy(layer), action_space="one-hot"), zoo.batch_for("DQNLoss")
    with stock_torchrl():
        expected = loss(batch.clone())["loss"]
    with layer.register_forward_hook(look):
        assert loss(batch.clone())["loss"] != expected
    assert loss.eval()(batch.clone())["loss"] == expected
    with pytest.raises(RuntimeError, match="shapes"):
        loss.train()(batch.set("observation", torch.ones(zoo.ROWS, 9)))
    assert set(seen) == {True} and layer.weight is layer.weight_mu


def test_a_compiled_loss_is_noisy_too():
    loss, batch = layers.build("DQNLoss", "noisy"), zoo.batch_for("DQNLoss")
    expected = loss(batch.clone())["loss"]
    assert torch.compile(loss, backend="eager", fullgraph=True)(batch.clone())["loss"] == expected


@pytest.mark.fixes("losses.apply")
@pytest.mark.parametrize("rebinds", [False, True])
@pytest.mark.parametrize("name", ["DDPGLoss", "SACLoss", "TD3Loss", "REDQLoss", "DreamerV3Loss"])
def test_a_function_changes_each_weight_once(name, rebinds):
    def shift(layer):
        if isinstance(layer, nn.Linear):
            layer.weight.data = layer.weight.data + 1 if rebinds else layer.weight.data.add_(1)

    loss = zoo.factory(name)()
    loss(zoo.batch_for(name))  # its value estimator holds the networks again
    weights = [weight for key, weight in loss.named_parameters() if key.endswith("weight")]
    expected = [weight + 1 for weight in weights]
    nn.ModuleList([loss]).apply(shift)
    assert all(map(torch.equal, weights, expected))


@pytest.mark.fixes("losses.apply")
def test_a_function_can_freeze_an_ensemble_and_reaches_an_estimators_critic():
    def freeze(layer):
        if isinstance(layer, nn.Linear):
            layer.requires_grad_(False)

    loss = zoo.factory("TQCLoss")().apply(freeze)
    assert not any(weight.requires_grad for weight in loss.qvalue_network_params.parameters())
    critic, seen = zoo.value(), []
    GAE(gamma=0.9, lmbda=0.9, value_network=critic).apply(seen.append)
    assert Counter(seen[:-1]) == Counter(critic.modules())


@pytest.mark.fixes("losses.apply", raises=AttributeError, match="eval")
def test_a_function_gets_nothing_but_modules():
    assert not zoo.factory("DQNLoss")().apply(lambda layer: layer.eval()).value_network.training


def test_registered_networks_are_visited_as_on_stock():
    loss, ours, stocks = zoo.sharing(PPOLoss, zoo.policy, zoo.value, functional=False), [], []
    loss.apply(ours.append)
    with stock_torchrl():
        loss.apply(stocks.append)
    assert ours == stocks


@pytest.mark.parametrize("apart", [False, True])
def test_a_function_changes_each_copy_of_a_shared_trunk_once(apart):
    loss = zoo.sharing(SACLoss, zoo.policy, zoo.critic, separate_losses=apart, target_entropy=-1)
    biases = [bias for key, bias in loss.named_parameters() if key.endswith("bias")]
    expected = [bias + 1 for bias in biases]
    loss.apply(lambda layer: layer.bias.data.add_(1) if isinstance(layer, nn.Linear) else None)
    assert all(map(torch.equal, biases, expected))
