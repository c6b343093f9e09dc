"""The critic's target of a trunk that only the actor trains."""

import pytest
from torch import nn
from torchrl.objectives import DDPGLoss, TD3Loss

from tests.objectives import zoo
from tests.objectives.test_buffers import UPDATERS

pytestmark = pytest.mark.filterwarnings("ignore")
LOSSES = {
    "one critic": lambda actor, critic, **options: DDPGLoss(actor, critic(), **options),
    "ensemble": lambda actor, critic, **options: TD3Loss(actor, critic(), bounds=(-1, 1), **options),
    "list": lambda actor, critic, **options: TD3Loss(actor, [critic(), critic()], bounds=(-1, 1), **options),
}


def share_that_arrives(name, kind, device, **options):
    trunk = zoo.Module(layer := nn.Linear(zoo.OBS, zoo.OBS), ["observation"], ["hidden"])
    nn.init.zeros_(layer.weight)
    actor = zoo.head(nn.Linear(zoo.OBS, zoo.ACT), [], ["action"], trunk)

    def critic():
        return zoo.head(nn.Bilinear(zoo.OBS, zoo.ACT, 1), ["action"], ["state_action_value"], trunk)

    loss = LOSSES[name](actor, critic, **options)
    updater = UPDATERS[kind][0](loss)
    loss.to(device)
    nn.init.ones_(layer.weight)
    updater.step()
    targets = loss.target_value_network_params if name == "one critic" else loss.target_qvalue_network_params
    return targets["module", "0", "module", "weight"].unique().item()


@pytest.mark.fixes("losses.target_buffers")
@pytest.mark.parametrize("kind", UPDATERS)
@pytest.mark.parametrize("name", ["one critic", "ensemble"])
def test_the_target_follows_the_trunk(name, kind, accelerator):
    assert share_that_arrives(name, kind, accelerator, separate_losses=True) == pytest.approx(UPDATERS[kind][1])


@pytest.mark.parametrize(("name", "separate"), [("one critic", False), ("list", False), ("list", True)])
def test_a_trunk_that_torchrl_updates_is_not_updated_twice(name, separate):
    assert share_that_arrives(name, "soft", "cpu", separate_losses=separate) == 0.25
