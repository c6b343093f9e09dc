"""Discounts in half precision, and forward passes that spell out a dtype or a device."""

import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torchrl.objectives import DreamerV3ValueLoss, DreamerValueLoss, GAILLoss, RNDLoss
from torchrl.objectives.value import GAE, TD0Estimator, TD1Estimator, TDLambdaEstimator, VTrace

from tests.objectives import zoo
from tests.stock import stock_torchrl
from torchrl_devicefix.objectives.forward import FIX
from torchrl_devicefix.objectives.subclasses import inherit_forward
from torchrl_devicefix.testing.loss_trial import Trial
from torchrl_devicefix.testing.losses import check_loss

pytestmark = pytest.mark.filterwarnings("ignore:No target network updater")
GAMMA = 0.999


def steps(length, dtype):
    ones, done = torch.ones(1, length, 1, dtype=dtype), torch.zeros(1, length, 1, dtype=torch.bool)
    after = {"state_value": ones, "reward": ones - 1, "done": done, "terminated": done}
    return TensorDict(state_value=ones, next=after, batch_size=[1, length])


@pytest.mark.fixes("losses.discount")
@pytest.mark.parametrize(
    ("estimator", "options"),
    [
        (TD0Estimator, {}),
        (TD1Estimator, {}),
        (TDLambdaEstimator, {"lmbda": GAMMA}),
        (GAE, {"lmbda": GAMMA}),
        (GAE, {"lmbda": GAMMA, "vectorized": True}),
    ],
)
def test_an_estimator_in_bfloat16_still_discounts(estimator, options):
    def advantage(dtype):
        return estimator(gamma=GAMMA, value_network=None, **options).to(dtype)(steps(50, dtype))["advantage"].float()

    torch.testing.assert_close(advantage(torch.bfloat16), advantage(torch.float32), rtol=0.02, atol=0)


@pytest.mark.fixes("losses.discount", raises=(AssertionError, NotImplementedError))
def test_an_estimator_built_on_meta_keeps_gamma():
    with torch.device("meta"):
        estimator = GAE(gamma=0.5, lmbda=0.25, value_network=None)
    estimator.to("meta").to_empty(device="cpu")
    assert (estimator.gamma, estimator.lmbda) == (0.5, 0.25)


@pytest.mark.fixes("losses.discount")
@pytest.mark.parametrize("loss_class", [DreamerValueLoss, DreamerV3ValueLoss])
def test_dreamers_weights_of_imagined_steps_decay_in_bfloat16(loss_class):
    def value_loss(dtype):
        torch.manual_seed(0)
        dream = TensorDict(
            state=torch.zeros(1, 500, zoo.OBS), lambda_target=torch.full((1, 500, 1), 4.0), batch_size=[1, 500]
        )
        return loss_class(zoo.latent_value(), gamma=GAMMA).to(dtype)(dream.to(dtype))[0]["loss_value"].float()

    torch.testing.assert_close(value_loss(torch.bfloat16), value_loss(torch.float32), rtol=0.03, atol=0)


@pytest.mark.fixes("losses.discount")
def test_td_mpc2_and_dreamer_v3_targets_are_discounted_in_bfloat16():
    ones = torch.ones(1, 1, 1, dtype=torch.bfloat16)
    planner = zoo.factory("TdMpc2Loss")().bfloat16()
    planner._q_value = lambda *args, **kwargs: ones
    dreamer = zoo.factory("DreamerV3ActorLoss")()
    dreamer.make_value_estimator(gamma=GAMMA)
    targets = [
        planner._td_targets(ones.expand(1, 1, zoo.OBS), ones - 1, ones < 0),
        dreamer.bfloat16().lambda_target(ones - 1, ones, ones),
    ]
    assert [target.item() for target in targets] == pytest.approx([GAMMA, GAMMA])


@pytest.mark.fixes("losses.forward", match="dtype|scalar type|float32|BFloat16")
@pytest.mark.parametrize(
    "name", ["GAILLoss", "RNDLoss", "DistributionalDQNLoss", "WorldModelLoss", "ExponentialQuadraticCost"]
)
def test_losses_compute_in_the_dtype_that_they_were_cast_to(name, accelerator):
    check_loss(zoo.factory(name), zoo.batch_for(name), accelerator, only="cast")


def test_rnd_does_not_round_float64_observations():
    loss = RNDLoss(nn.Linear(1, 1), nn.Linear(1, 1), update_fraction=1.0).double()
    seen = []
    loss.predictor_network.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].item()))
    loss(TensorDict({("next", "observation"): torch.full((1, 1), 0.1, dtype=torch.float64)}, [1]))
    assert seen == [0.1]


def test_a_network_that_asks_for_float32_gets_it():
    class InSingle(nn.Linear):
        def forward(self, x):
            assert x.float().dtype == torch.float32
            return super().forward(x)

    loss = RNDLoss(InSingle(zoo.OBS, 1), InSingle(zoo.OBS, 1)).bfloat16()
    assert loss(zoo.batch_for("RNDLoss"))["loss_predictor"].dtype == torch.bfloat16


@pytest.mark.fixes("losses.forward", raises=RuntimeError, match="same device")
def test_distributional_dqn_writes_priorities_to_a_batch_without_a_device(accelerator):
    name = "DistributionalDQNLoss"
    expected, batch = zoo.batch_for(name), zoo.batch_for(name).to(accelerator).clear_device_()
    Trial(zoo.factory(name), expected).loss(expected)
    Trial(zoo.factory(name), expected).loss.to(accelerator)(batch)
    assert batch.device is None
    torch.testing.assert_close(batch["td_error"], expected["td_error"].to(accelerator))


def test_a_subclass_from_before_the_import_gets_the_fix_of_forward():
    with stock_torchrl():

        class Child(GAILLoss):
            pass

        class Grandchild(Child):
            pass

        class WithItsOwn(Child):
            def forward(self, batch):
                return super().forward(batch).set("own", torch.ones(()))

        inherit_forward(FIX)  # as the import does
    for loss_class in (Grandchild, WithItsOwn):
        output = Trial(zoo.factory("GAILLoss", loss_class), zoo.batch_for("GAILLoss")).to(torch.float64).forward()
        assert output["loss"].dtype == torch.float64
        assert ("own" in output) == (loss_class is WithItsOwn)


@pytest.mark.fixes("losses.discount")
@pytest.mark.parametrize(
    "discount",
    [
        lambda: TD0Estimator(gamma=GAMMA, value_network=None).gamma,
        lambda: TD1Estimator(gamma=GAMMA, value_network=None).gamma,
        lambda: TDLambdaEstimator(gamma=0.5, lmbda=GAMMA, value_network=None).lmbda,
        lambda: GAE(gamma=0.5, lmbda=GAMMA, value_network=None).lmbda,
        lambda: VTrace(gamma=GAMMA, actor_network=zoo.policy(), value_network=zoo.value()).gamma,
        lambda: zoo.factory("DistributionalDQNLoss")().gamma,
        lambda: zoo.factory("TdMpc2Loss")().discount,
    ],
)
def test_a_half_precision_default_dtype_does_not_round_discounts(discount):
    torch.set_default_dtype(torch.bfloat16)
    try:
        value = discount().item()
    finally:
        torch.set_default_dtype(torch.float32)
    assert value == pytest.approx(GAMMA)
