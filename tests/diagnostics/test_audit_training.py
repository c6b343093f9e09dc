import copy

import pytest
import torch
from torchrl.objectives import SoftUpdate

from tests.objectives import zoo
from tests.trainers.builders import algorithm_trainer
from torchrl_devicefix.diagnostics import audit

pytestmark = pytest.mark.filterwarnings("ignore")


def problems(obj):
    return {row.path: row.problem for row in audit(obj).problems}


def test_a_weight_that_no_optimizer_steps():
    loss = zoo.factory("SACLoss")()
    most = torch.optim.Adam(weight for weight in loss.parameters() if weight is not loss.log_alpha)
    assert problems([loss, most]) == {"[0].log_alpha": "untrained weight"}
    assert not problems([loss, most, torch.optim.Adam([loss.log_alpha])])
    loss.log_alpha.requires_grad_(False)
    assert not problems([loss, most])


def test_an_updater_of_another_loss():
    loss = zoo.factory("DQNLoss")()
    updater, twin = SoftUpdate(loss, tau=0.1), copy.deepcopy(loss)
    assert not problems(updater) and not problems([updater, {"far": {"away": loss}}])
    found = audit({"loss": twin, "optimizer": torch.optim.Adam(twin.parameters()), "updater": updater})
    assert [(row.path, row.problem) for row in found.problems] == [('["updater"]', "broken tie")]
    assert 'another DQNLoss than ["loss"]' in str(found)


@pytest.mark.parametrize("name", ["TD3", "SAC", "PPO"])
def test_a_sound_trainer_has_neither(name):
    assert not problems(algorithm_trainer(name))
