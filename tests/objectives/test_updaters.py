import copy

import pytest
import torch
from torch import nn
from torchrl.objectives import DQNLoss, HardUpdate, SoftUpdate

from tests.objectives import zoo

UPDATERS = {
    "soft": (lambda loss: SoftUpdate(loss, tau=0.25), 0.25),
    "hard": (lambda loss: HardUpdate(loss, value_network_update_interval=1), 1.0),
}


def dqn():
    return DQNLoss(zoo.greedy(nn.Linear(zoo.OBS, zoo.ACT)), action_space="one-hot")


def target_after(step, loss):
    loss.value_network_params.data.apply_(lambda weight: weight.fill_(1))
    loss.target_value_network_params.data.zero_()
    step()
    return {
        value for weight in loss.target_value_network_params.values(True, True) for value in weight.flatten().tolist()
    }


@pytest.mark.fixes("losses.updaters")
@pytest.mark.parametrize("kind", UPDATERS)
@pytest.mark.parametrize("event", ["meta", "assign", "deepcopy"])
def test_an_updater_follows_its_loss(kind, event, accelerator):
    make, expected = UPDATERS[kind]
    loss = dqn()
    updater = make(loss)
    updater.step()
    if event == "meta":
        loss.to("meta").load_state_dict(dqn().to(accelerator).state_dict(), assign=True)
    elif event == "assign":
        loss.load_state_dict(dqn().state_dict(), assign=True)
    else:
        loss, updater = copy.deepcopy((loss, updater))
    assert target_after(updater.step, loss) == {expected}


@pytest.mark.fixes("losses.updaters", raises=NotImplementedError, match="is_set_to")
def test_an_updater_is_made_while_the_loss_is_on_meta():
    loss = dqn().to("meta")
    updater = SoftUpdate(loss, tau=0.25)
    loss.load_state_dict(dqn().state_dict(), assign=True)
    assert target_after(updater.step, loss) == {0.25}


def test_init_copies_the_current_weights_again():
    loss = dqn()
    updater = SoftUpdate(loss, tau=0.25)
    loss.load_state_dict(dqn().state_dict(), assign=True)
    with pytest.warns(UserWarning, match="already initialized"):
        assert target_after(updater.init_, loss) == {1.0}


def test_a_compiled_step_follows_too():
    loss = dqn()
    updater = SoftUpdate(loss, tau=0.25)
    loss.load_state_dict(dqn().state_dict(), assign=True)
    assert target_after(torch.compile(updater.step, backend="eager", fullgraph=True), loss) == {0.25}
