import pytest
import torch
from tensordict import TensorDict
from torchrl.collectors import VanillaWeightUpdater

from tests.collectors.builders import collector_of, counted, linear_policy

FORMS = {
    "module": lambda update, policy: update(policy),
    "policy=": lambda update, policy: update(policy=policy),
    "state dict": lambda update, policy: update(policy.state_dict()),
    "nested dict": lambda update, policy: update(weights=TensorDict.from_module(policy).to_dict()),
    "by worker": lambda update, policy: update({0: TensorDict.from_module(policy)}),
    "weights_dict": lambda update, policy: update(weights_dict={"policy": policy}),
}


def constant_policy(value, device="cpu"):
    policy = linear_policy().to(device)
    torch.nn.init.zeros_(policy.module.weight)
    torch.nn.init.constant_(policy.module.bias, value)
    return policy


@pytest.mark.fixes("collectors.weights", raises=(AttributeError, AssertionError))
@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_weights(accelerator, form):
    for source, target in (("cpu", accelerator), (accelerator, "cpu")):
        collector = collector_of(counted(target), constant_policy(0.0, target))
        FORMS[form](collector.update_policy_weights_, constant_policy(0.5, source))
        assert (next(iter(collector))["action"] == 0.5).all()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.fixes("collectors.weights", raises=(TypeError, KeyError))
@pytest.mark.parametrize("form", ["module", "state dict", "by worker"])
def test_the_deprecated_updater_takes_them_too(accelerator, form):
    policy = constant_policy(0.0)
    updater = VanillaWeightUpdater(policy_weights=TensorDict.from_module(policy).data.lock_())
    collector = collector_of(counted(), policy, weight_updater=updater)
    FORMS[form](collector.update_policy_weights_, constant_policy(0.5, accelerator))
    assert (next(iter(collector))["action"] == 0.5).all()


def test_without_arguments_the_copy_follows_the_original(accelerator):
    policy = constant_policy(0.0)
    collector = collector_of(counted(), policy, policy_device=accelerator)
    torch.nn.init.constant_(policy.module.bias, 0.5)
    collector.update_policy_weights_()
    assert (next(iter(collector))["action"] == 0.5).all()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"weights": {"module.bias": torch.ones(1), "module.weight": torch.ones(1, 5)}}, ValueError, r"\[1, 5\]"),
        ({"weights_dict": {"policy": constant_policy(1.0), "critic": linear_policy()}}, KeyError, "critic"),
        ({"weights": {3: constant_policy(1.0)}}, KeyError, "worker 0"),
    ],
)
def test_weights_that_do_not_fit_change_nothing(arguments, error, message):
    collector = collector_of(counted(), constant_policy(0.0))
    with pytest.raises(error, match=message):
        collector.update_policy_weights_(**arguments)
    assert (next(iter(collector))["action"] == 0).all()
