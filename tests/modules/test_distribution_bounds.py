import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import ProbabilisticTensorDictModule, ProbabilisticTensorDictSequential
from torch import nn
from torchrl.envs import ExplorationType, set_exploration_type
from torchrl.modules import TanhNormal

from tests.modules.builders import DROP_INS, HIGH, LOW, gaussian_net, probabilistic_actor
from tests.stock import stock_torchrl


def tensordict_actor():
    head = ProbabilisticTensorDictModule(
        ["loc", "scale"], ["action"], distribution_class=TanhNormal, distribution_kwargs={"low": LOW, "high": HIGH}
    )
    return ProbabilisticTensorDictSequential(gaussian_net(), head)


def assert_bounds_on(actor, device):
    bounds = actor[-1].distribution_kwargs
    assert bounds["low"].device == bounds["high"].device == device
    assert torch.equal(bounds["low"].cpu(), LOW) and torch.equal(bounds["high"].cpu(), HIGH)


@pytest.mark.fixes("modules.distribution_bounds")
@pytest.mark.parametrize("make", [probabilistic_actor, tensordict_actor])
@pytest.mark.parametrize("move", ["parent", "to_empty", "assign"])
def test_bounds_follow(make, move, accelerator):
    actor = make()
    parent = nn.ModuleList([actor])
    state = {key: value.to(accelerator) for key, value in parent.state_dict().items()}
    if move == "parent":
        parent.to(accelerator)
    elif move == "to_empty":
        parent.to("meta").to_empty(device=accelerator)
    else:
        parent.to("meta").load_state_dict(state, assign=True)
    assert_bounds_on(actor, accelerator)


@pytest.mark.fixes("modules.distribution_bounds")
def test_a_bfloat16_actor_gives_bfloat16_actions():
    actor = tensordict_actor().bfloat16()
    assert actor(TensorDict(observation=torch.ones(3, dtype=torch.bfloat16)))["action"].dtype == torch.bfloat16


def test_actors_that_share_their_kwargs_move_apart(accelerator):
    shared = {"low": LOW, "high": HIGH}
    moved, left = probabilistic_actor(distribution_kwargs=shared), probabilistic_actor(distribution_kwargs=shared)
    assert_bounds_on(moved.to(accelerator), accelerator)
    assert_bounds_on(left, torch.device("cpu"))


def test_the_drop_in_moves_its_bounds_with_the_swap_off(accelerator):
    with stock_torchrl():
        actor = probabilistic_actor(DROP_INS)
        state = actor.state_dict()
        assert_bounds_on(actor.to(accelerator), accelerator)
        actor.load_state_dict(state, assign=True)
        assert_bounds_on(actor, torch.device("cpu"))


def test_seeded_samples_are_those_of_stock():
    def sample():
        torch.manual_seed(0)
        with set_exploration_type(ExplorationType.RANDOM):
            return probabilistic_actor().to("cpu")(TensorDict(observation=torch.ones(5, 3), batch_size=[5]))["action"]

    with stock_torchrl():
        expected = sample()
    assert torch.equal(sample(), expected)
