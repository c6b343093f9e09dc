import pytest
import torch
from torch import nn
from torchrl import objectives
from torchrl.modules import ValueOperator
from torchrl.objectives import value

from tests.objectives import zoo
from tests.stock import stock_torchrl

pytestmark = pytest.mark.filterwarnings("ignore")
LOSSES = {
    "PPOLoss": {"functional": False},
    "ClipPPOLoss": {},
    "KLPENPPOLoss": {},
    "A2CLoss": {},
    "ReinforceLoss": {"delay_value": True},
}
ESTIMATORS = {
    "GAE": lambda **options: value.GAE(lmbda=0.9, **options),
    "shifted": lambda **options: value.GAE(lmbda=0.9, shifted=True, **options),
    "TD0": value.TD0Estimator,
    "TD1": value.TD1Estimator,
    "TDLambda": lambda **options: value.TDLambdaEstimator(lmbda=0.9, **options),
    "VTrace": lambda **options: value.VTrace(actor_network=zoo.policy(), **options),
}


def critic(lazy):
    """Either way its weights are the next random draws after the seed."""
    network = ValueOperator(nn.LazyLinear(1))
    if not lazy:
        torch.manual_seed(1)
        network(zoo.batch_for("PPOLoss"))
    return network


@pytest.mark.fixes("losses.lazy_critics", raises=ValueError, match="uninitialized")
@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_computes_its_own_advantage(name):
    def gradient(lazy):
        torch.manual_seed(0)
        loss = getattr(objectives, name)(zoo.policy(), network := critic(lazy), **LOSSES[name])
        torch.manual_seed(1)
        losses = loss(zoo.batch_for(name))
        (losses["loss_value"] if name == "ReinforceLoss" else losses["loss_critic"]).backward()
        return network.module.weight.grad

    torch.testing.assert_close(gradient(lazy=True), gradient(lazy=False))


@pytest.mark.fixes("losses.lazy_critics", raises=ValueError, match="uninitialized")
@pytest.mark.parametrize("name", ESTIMATORS)
def test_an_estimator_shapes_its_critic(name):
    def advantage(lazy):
        torch.manual_seed(0)
        estimator = ESTIMATORS[name](gamma=0.9, value_network=None)
        vars(estimator)["value_network"] = network = critic(lazy)
        torch.manual_seed(1)
        result = estimator(zoo.batch_for("PPOLoss"))["advantage"]
        assert network.module.weight.requires_grad
        return result

    torch.testing.assert_close(advantage(lazy=True), advantage(lazy=False))


def test_value_estimate_separate_tensors_and_a_device(accelerator):
    batch = zoo.batch_for("PPOLoss")
    estimate = value.TD0Estimator(gamma=0.9, value_network=critic(lazy=True)).value_estimate(batch.copy())
    assert estimate.isfinite().all() and not estimate.requires_grad
    loss = objectives.A2CLoss(zoo.policy(), network := critic(lazy=True)).to(accelerator)
    loss(**batch.to(accelerator).flatten_keys("_").exclude("loc", "scale", "action_log_prob"))
    assert network.module.weight.shape == (1, zoo.OBS) and network.module.weight.device == accelerator


def test_shaping_is_no_batch_for_the_statistics():
    network = ValueOperator(nn.Sequential(nn.LazyBatchNorm1d(), nn.LazyLinear(1)))
    value.GAE(gamma=0.9, lmbda=0.9, value_network=network, shifted=True)(zoo.batch_for("PPOLoss"))
    assert network.module[0].num_batches_tracked == 1 and network.module[0].training


def test_with_a_given_advantage_the_draws_are_stocks():
    def weights():
        torch.manual_seed(0)
        actor = zoo.stochastic(zoo.head(nn.Sequential(nn.LazyLinear(4), zoo.LocAndScale()), [], ["loc", "scale"]))
        loss = objectives.ClipPPOLoss(actor, critic(lazy=True))
        loss(zoo.batch_for("PPOLoss").update(dict.fromkeys(["advantage", "value_target"], torch.ones(zoo.ROWS, 1))))
        return list(loss.parameters())

    with stock_torchrl():
        expected = weights()
    torch.testing.assert_close(weights(), expected, rtol=0, atol=0)
