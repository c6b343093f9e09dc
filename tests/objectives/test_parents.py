"""Loads through a parent module that holds more than the loss."""

import copy
from collections import OrderedDict

import pytest
import torch
from torch import nn
from torchrl.objectives import BCLoss, SACLoss

from tests.objectives import zoo
from torchrl_devicefix.objectives.ties import broken_ties

pytestmark = pytest.mark.filterwarnings("ignore:No target network updater", "ignore:The name target_")
BIAS = "loss.qvalue_network_params.module.1.module.0.bias"


def agent(*names):
    trunk = zoo.trunk()
    actor, critic = zoo.policy(trunk), zoo.critic(trunk)
    loss = SACLoss(actor, critic, separate_losses=True)
    children = {"actor": actor, "critic": critic, "loss": loss, "cloning": BCLoss(actor)}
    return nn.ModuleDict([(name, children[name]) for name in names])


def checkpoint(module, device="cpu"):
    return {key: value.to(device, copy=True) for key, value in module.state_dict().items()}


def assert_holds(module, state):
    torch.testing.assert_close(dict(module.state_dict()), dict(state), rtol=0, atol=0)


@pytest.mark.parametrize("names", [("loss", "actor", "critic"), ("loss", "cloning"), ("actor", "loss")])
def test_siblings_stay_tied_through_assign(names, accelerator):
    parent, state = agent(*names), checkpoint(agent(*names), accelerator)
    count, hooks = len(list(parent.parameters())), parent._load_state_dict_post_hooks
    parent.load_state_dict(state, assign=True)
    assert broken_ties(parent["loss"]) == []
    assert len(list(parent.parameters())) == count
    assert parent._load_state_dict_post_hooks is hooks and hooks == OrderedDict()
    assert_holds(parent, state)


@pytest.mark.parametrize("assign", [False, True])
def test_loading_the_critic_after_its_loss_leaves_the_ensemble_alone(assign):
    def make():
        critic = zoo.critic()
        return critic, SACLoss(zoo.policy(), critic)

    (critic, loss), (critic_state, state) = make(), map(checkpoint, make())
    loss.to("meta")
    (loss if assign else loss.to_empty(device="cpu")).load_state_dict(copy.deepcopy(state), assign=assign)
    critic.load_state_dict(critic_state)
    assert_holds(loss, state)


def test_a_critic_that_is_loaded_before_its_loss_keeps_its_values(accelerator):
    parent, state = agent("critic", "loss"), checkpoint(agent("critic", "loss"), accelerator)
    parent.to("meta").to_empty(device=accelerator).load_state_dict(state)
    assert_holds(parent, state)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("fault", ["size", "missing"])
def test_entries_that_do_not_fit_leave_the_loss_as_it_was(fault, assign):
    parent, source = agent("loss"), agent("loss")
    source["loss"](zoo.batch_for("SACLoss"))
    before, state = checkpoint(parent), checkpoint(source) | {"stranger": torch.zeros(1), BIAS: torch.zeros(7)}
    if fault == "missing":
        del state[BIAS]
    with pytest.raises(RuntimeError, match=BIAS) as raised:
        parent.load_state_dict(state, assign=assign)
    assert "stranger" in str(raised.value)
    assert_holds(parent, before)


@pytest.mark.parametrize("forgiven_by", ["strict=False", "a hook"])
def test_a_missing_key_that_is_forgiven_does_not_stop_the_load(forgiven_by):
    parent, state = agent("loss"), checkpoint(agent("loss"))
    kept = {BIAS: checkpoint(parent)[BIAS]}
    del state[BIAS]
    if forgiven_by == "a hook":
        parent.register_load_state_dict_post_hook(lambda _, keys: keys.missing_keys.clear())
    result = parent.load_state_dict(state, strict=forgiven_by == "a hook")
    assert result.missing_keys == ([] if forgiven_by == "a hook" else [BIAS])
    assert_holds(parent, state | kept)
