import pytest
import torch
from tensordict import TensorDict
from torchrl.data import Categorical, Composite, OneHot
from torchrl.modules import EGreedyModule, OrnsteinUhlenbeckProcessModule, TanhModule

from tests.modules.builders import DROP_INS, LOW, actions, box
from tests.stock import stock_torchrl


def explore_with_mask(module, spec):
    return module(TensorDict(action=spec.zero(), mask=torch.tensor([False, True, False])))["action"]


@pytest.mark.fixes("modules.given_spec")
@pytest.mark.parametrize("kind", [Categorical, OneHot])
def test_egreedy_leaves_no_mask_behind(kind):
    spec = kind(3)
    action = explore_with_mask(EGreedyModule(spec, action_mask_key="mask"), spec)
    assert action.tolist() in (1, [False, True, False])
    assert spec.mask is None


def test_egreedy_puts_back_the_mask_that_the_spec_had():
    spec = Categorical(3, mask=torch.tensor([True, True, False]))
    with stock_torchrl():
        explore_with_mask(DROP_INS.EGreedyModule(spec, action_mask_key="mask"), spec)
    assert spec.mask.tolist() == [True, True, False]


@pytest.mark.fixes("modules.given_spec", raises=(AssertionError, RuntimeError))
@pytest.mark.parametrize("locked", [False, True])
def test_ornstein_uhlenbeck_adds_no_keys(locked):
    spec = Composite(action=box())
    module = OrnsteinUhlenbeckProcessModule(spec=spec.lock_() if locked else spec)
    assert module(actions())["action"].abs().sum() > 0
    assert list(spec.keys()) == ["action"]


@pytest.mark.fixes("modules.given_spec")
def test_tanh_module_adds_no_keys():
    spec = Composite(action=box())
    TanhModule(["action", "other"], spec=spec)
    assert list(spec.keys()) == ["action"]


@pytest.mark.fixes("modules.given_spec")
def test_loading_a_tanh_module_leaves_the_bounds_of_the_spec():
    spec = box()
    TanhModule(["action"], spec=spec).load_state_dict({"action_low": -torch.ones(2), "action_high": torch.ones(2)})
    assert torch.equal(spec.low, LOW)
