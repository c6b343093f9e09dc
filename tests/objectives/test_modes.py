import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torchrl.envs import StepCounter, TransformedEnv
from torchrl.objectives import CrossQLoss, DQNLoss, DreamerActorLoss
from torchrl.objectives.value import GAE

from tests.objectives import zoo

pytestmark = pytest.mark.filterwarnings("ignore")


def modes_while_running(loss, batch):
    seen = set()

    def note(module, _):
        if isinstance(module, nn.Linear | nn.Embedding):
            seen.add(module.training)

    with nn.modules.module.register_module_forward_pre_hook(note):
        loss(batch)
    return seen


@pytest.mark.parametrize("name", [name for name in zoo.BUILDERS if name != "ExponentialQuadraticCost"])
def test_eval_reaches_every_layer_that_runs_through_a_parent(name):
    loss = zoo.factory(name)()
    loss(zoo.batch_for(name))  # it makes its value estimator, which may copy a network
    nn.ModuleList([loss]).eval()
    for _ in range(2):
        assert modes_while_running(loss, zoo.batch_for(name)) == {False}
    if name not in ("CrossQLoss", "TdMpc2Loss", "RNDLoss"):  # they run a critic or a target in eval mode on purpose
        assert modes_while_running(loss.train(), zoo.batch_for(name)) == {True}


@pytest.mark.fixes("losses.mode")
def test_a_validation_batch_leaves_statistics_alone():
    norm = nn.BatchNorm1d(zoo.OBS)
    loss = DQNLoss(zoo.greedy(nn.Sequential(norm, nn.Linear(zoo.OBS, zoo.ACT))), action_space="one-hot")
    loss.eval()(zoo.batch_for("DQNLoss"))
    assert norm.num_batches_tracked == 0
    loss.train()(zoo.batch_for("DQNLoss"))
    assert norm.num_batches_tracked == 1


@pytest.mark.fixes("losses.mode")
def test_an_estimator_and_an_imagined_env_pass_the_mode_on():
    critic = zoo.value()
    GAE(gamma=0.9, lmbda=0.9, value_network=critic).eval()
    assert not critic.training
    loss = zoo.dreamer_actor(DreamerActorLoss)
    loss.model_based_env = TransformedEnv(loss.model_based_env, StepCounter())
    assert not loss.eval().model_based_env.base_env.world_model.training


def test_crossq_goes_on_training_its_critic_and_an_owner_is_no_network():
    loss = CrossQLoss(zoo.policy(), zoo.critic())
    vars(loss)["owner"] = nn.ModuleList([loss])
    loss.train()(zoo.batch_for("CrossQLoss"))
    assert loss.qvalue_network.training
    assert not torch.nn.Module.eval(loss).qvalue_network.training


def with_frozen_encoder(name):
    loss = zoo.factory(name)()
    network = loss.qvalue_network if name == "CrossQLoss" else loss.actor_network
    encoder = next(layer for layer in network.modules() if isinstance(layer, zoo.Net))
    return loss, network, encoder.eval()


@pytest.mark.parametrize("name", ["DDPGLoss", "SACLoss", "KLPENPPOLoss", "CrossQLoss"])
@settings(max_examples=5)
@given(st.lists(st.sampled_from(["train", "eval", "run"]), max_size=4))
def test_a_layer_that_the_user_keeps_in_eval_mode_stays_there(name, calls):
    loss, network, encoder = with_frozen_encoder(name)
    before = [layer.training for layer in network.modules()]
    for call in [*calls, "train", "run"]:
        loss(zoo.batch_for(name)) if call == "run" else getattr(loss, call)()
    assert [layer.training for layer in network.modules()] == before
    assert network.training and not encoder[0].training


def test_either_of_two_losses_or_a_copy_ends_the_pause_of_a_shared_network():
    actor = zoo.greedy()
    first, second = (DQNLoss(actor, action_space="one-hot").eval() for _ in range(2))
    assert copy.deepcopy(first).train().value_network.training and not actor.training
    second.train()
    assert all(layer.training for layer in actor.modules())
    actor.eval()
    assert not first.train().value_network.training
