import copy
import pickle

import pytest
import torch
import torchrl.modules
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict
from torch import nn
from torchrl.data import Bounded, Categorical, Composite, OneHot

from tests.modules.builders import DROP_INS, EXPLORERS, HIGH, HOLDERS, LOW, action_specs, box, plain_sequence
from tests.stock import stock_torchrl

CPU = torch.device("cpu")
every_holder = pytest.mark.parametrize("kind", HOLDERS)


def assert_placed(module, device, dtype=torch.float32):
    for spec in action_specs(module):
        assert spec.device == device
        if isinstance(spec, Bounded):
            assert spec.dtype == spec.low.dtype == dtype
            assert torch.equal(spec.low.cpu().float(), LOW) and torch.equal(spec.high.cpu().float(), HIGH)
        else:
            assert not spec.dtype.is_floating_point


def state_on(module, *destination):
    return {key: value.to(*destination) for key, value in module.state_dict().items()}


@pytest.mark.fixes("modules.specs")
@every_holder
def test_specs_follow_a_parent(kind, accelerator):
    parent = nn.ModuleList([HOLDERS[kind](torchrl.modules)])
    assert_placed(parent.to(accelerator), accelerator)
    assert_placed(parent.half(), accelerator, torch.float16)
    assert_placed(parent.cpu(), CPU, torch.float16)


@pytest.mark.fixes("modules.specs", raises=(AssertionError, NotImplementedError))
@every_holder
@pytest.mark.parametrize("way_back", ["to_empty", "assign"])
def test_specs_come_back_from_meta(kind, way_back, accelerator):
    module = HOLDERS[kind](torchrl.modules)
    state = state_on(module, accelerator)
    module.to("meta")
    if way_back == "to_empty":
        module.to_empty(device=accelerator)
    else:
        module.load_state_dict(state, assign=True)
    assert_placed(module, accelerator)


@every_holder
def test_drop_ins_follow_with_the_swap_off(kind, accelerator):
    with stock_torchrl():
        module = HOLDERS[kind](DROP_INS)
        state = state_on(module, torch.float64)
        assert_placed(nn.ModuleList([module]).to(accelerator), accelerator)
        module.load_state_dict(state, assign=True)
        assert_placed(module, CPU, torch.float64)


@pytest.mark.fixes("modules.specs")
def test_a_head_without_weights_follows_an_assigning_load(accelerator):
    module = plain_sequence()
    module.load_state_dict(state_on(module, accelerator), assign=True)
    assert_placed(module, accelerator)


def test_a_load_that_assigns_nothing_moves_nothing(accelerator):
    actor = HOLDERS["Actor"](torchrl.modules)
    actor.load_state_dict(state_on(actor, accelerator))
    with pytest.raises(RuntimeError, match="size mismatch"):
        actor.load_state_dict({key: torch.ones(7, device=accelerator) for key in actor.state_dict()}, assign=True)
    assert_placed(actor, CPU)


@pytest.mark.fixes("modules.specs", raises=TypeError)
def test_to_takes_what_any_module_takes(accelerator):
    actor = HOLDERS["ProbabilisticActor"](torchrl.modules)
    assert_placed(actor.to(device=accelerator), accelerator)
    assert_placed(actor.to("cpu", torch.float64, non_blocking=True), CPU, torch.float64)
    assert_placed(actor.to(torch.ones(1, device=accelerator)), accelerator)
    assert_placed(actor.to(dest=CPU), CPU)


@pytest.mark.fixes("modules.specs")
@pytest.mark.parametrize("spec", [Categorical(2), OneHot(2)])
def test_integer_specs_stay_integer(spec):
    actor = torchrl.modules.QValueActor(nn.Linear(3, 2), spec=spec)
    assert actor.to(torch.float64).spec["action"].dtype == spec.dtype
    assert actor.type(torch.float32).spec["action"].dtype == spec.dtype


@pytest.mark.parametrize("destination", ["cpu", torch.float64, "accelerator"])
def test_the_moves_that_stock_gets_right_give_its_spec(destination, accelerator):
    destination = accelerator if destination == "accelerator" else destination
    with stock_torchrl():
        expected = HOLDERS["Actor"](torchrl.modules).to(destination).spec
    spec = HOLDERS["Actor"](torchrl.modules).to(destination).spec
    assert spec == expected and spec.device == expected.device


@pytest.mark.fixes("modules.specs")
@pytest.mark.parametrize("kind", ["Gaussian", "OU"])
def test_the_device_argument_places_the_spec(kind, accelerator):
    assert_placed(EXPLORERS[kind](device=accelerator), accelerator)


@pytest.mark.fixes("modules.specs", raises=(AssertionError, RuntimeError))
@pytest.mark.parametrize("name", ["EGreedyModule", "AdditiveGaussianModule", "OrnsteinUhlenbeckProcessModule"])
def test_exploration_modules_can_be_built_on_meta(name, accelerator):
    spec = box()
    with torch.device("meta"):
        module = getattr(torchrl.modules, name)(spec)
    assert all(buffer.is_meta for buffer in module.buffers())
    assert_placed(module.to_empty(device=accelerator), accelerator)


@pytest.mark.fixes("modules.specs", raises=RuntimeError, match="meta tensors")
@pytest.mark.parametrize("bounds", [{}, {"low": -2.0, "high": 3.0}])
def test_a_tanh_module_without_a_spec_can_be_built_on_meta(bounds, accelerator):
    twin = torchrl.modules.TanhModule(["action"], **bounds)
    with torch.device("meta"):
        module = torchrl.modules.TanhModule(["action"], **bounds)
    assert all(buffer.is_meta for buffer in module.buffers())
    module.to_empty(device=accelerator).load_state_dict(twin.state_dict())
    action = torch.linspace(-3, 3, 5)
    assert torch.equal(module(action.to(accelerator)).cpu(), twin(action))


@pytest.mark.parametrize("name", ["EGreedyModule", "AdditiveGaussianModule", "OrnsteinUhlenbeckProcessModule"])
def test_a_move_leaves_the_given_spec_alone(name, accelerator):
    spec = Composite(action=box())
    getattr(torchrl.modules, name)(spec).to(accelerator, torch.float16)
    assert spec == Composite(action=box()) and spec.device is None


def test_a_module_without_a_spec_moves(accelerator):
    assert torchrl.modules.AdditiveGaussianModule(device=accelerator).cpu().spec is None
    assert torchrl.modules.EGreedyModule(None).to(accelerator).spec is None


@pytest.mark.parametrize("placed_by", ["to", "argument", "action"])
def test_egreedy_still_obeys_the_mask_that_an_env_writes_on_its_spec(placed_by, accelerator):
    spec = Categorical(3)
    module = torchrl.modules.EGreedyModule(spec, device=accelerator if placed_by == "argument" else None)
    if placed_by == "to":
        module.to(accelerator).cpu().to(accelerator)
    for allowed in (2, 0):
        spec.update_mask(torch.arange(3) == allowed)
        data = TensorDict(action=torch.ones(50, dtype=torch.long), batch_size=[50], device=accelerator)
        assert module(data)["action"].tolist() == [allowed] * 50


MOVES = st.sampled_from(["device", "cpu", "half", "float", "meta", "copy", "pickle"])


@given(kind=st.sampled_from(sorted(HOLDERS)), moves=st.lists(MOVES, max_size=6))
def test_specs_follow_any_sequence_of_moves(accelerator, kind, moves):
    parent, device, dtype = nn.ModuleList([HOLDERS[kind](torchrl.modules)]), CPU, torch.float32
    for move in moves:
        if move in ("device", "cpu"):
            parent.to(device := accelerator if move == "device" else CPU)
        elif move in ("half", "float"):
            parent.to(dtype := getattr(torch, move))
        elif move == "meta":
            parent.to("meta").to_empty(device=device)
        else:
            parent = copy.deepcopy(parent) if move == "copy" else pickle.loads(pickle.dumps(parent))
        assert_placed(parent, device, dtype)


@every_holder
def test_pickles_do_not_mention_the_plugin(kind, accelerator):
    module = HOLDERS[kind](torchrl.modules).to(accelerator).cpu()
    if kind in EXPLORERS:
        module.step(3)
    assert b"torchrl_devicefix" not in pickle.dumps(module)
