"""Every loss in torchrl keeps the contract of ``check_loss``."""

import importlib
import pkgutil

import pytest
import torch
import torchrl.objectives

from tests.objectives import zoo
from tests.stock import stock_torchrl
from torchrl_devicefix.objectives import llm, losses
from torchrl_devicefix.testing.loss_trial import Trial
from torchrl_devicefix.testing.losses import check_loss

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:The name target_")
DROP_INS = {
    name: value
    for module in (losses, llm)
    for name, value in vars(module).items()
    if isinstance(value, type) and value.__module__ == module.__name__
}


def torchrl_losses():
    found = {}
    for module in pkgutil.walk_packages(torchrl.objectives.__path__, "torchrl.objectives."):
        for value in vars(importlib.import_module(module.name)).values():
            if isinstance(value, type) and issubclass(value, torchrl.objectives.LossModule):
                found[value.__name__] = value
    return found


def test_every_loss_in_torchrl_is_covered():
    assert torchrl_losses().keys() - {"LossModule"} == set(map(zoo.class_name, zoo.BUILDERS))


def test_every_loss_has_a_drop_in_that_inherits_as_upstream_does():
    upstream = torchrl_losses()
    assert DROP_INS.keys() == upstream.keys()
    for name, drop_in in DROP_INS.items():
        assert issubclass(drop_in, upstream[name])
        assert all(
            issubclass(drop_in, DROP_INS[base.__name__]) for base in upstream[name].__mro__ if base.__name__ in upstream
        )


@pytest.mark.parametrize("scenarios", ["move+cast+copy", "meta+load"])
@pytest.mark.parametrize("name", zoo.BUILDERS)
def test_contract(name, scenarios, accelerator):
    # The way back to the CPU is left to the random sequences.
    check_loss(zoo.factory(name), zoo.batch_for(name), accelerator, only=scenarios.split("+"), skip="move.back")


@pytest.mark.parametrize("name", ["GAILLoss", "TQCLoss"])
def test_drop_ins_keep_the_contract_with_the_swap_off(name, accelerator):
    scenarios = ["move.used", "cast.float64", "meta.assign", "copy", "load.resume"]
    with stock_torchrl():
        check_loss(zoo.factory(name, DROP_INS[name]), zoo.batch_for(name), accelerator, only=scenarios)


@pytest.mark.parametrize("name", zoo.BUILDERS)
def test_training_on_the_cpu_is_unchanged_bit_for_bit(name):
    def train():
        trial = Trial(zoo.factory(name), zoo.batch_for(name))
        built = torch.get_rng_state()
        output = trial.update().forward()
        return output, dict(trial.loss.state_dict()), built, torch.get_rng_state()

    with stock_torchrl():
        expected = train()
    torch.testing.assert_close(train(), expected, rtol=0, atol=0)
