import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torchrl.objectives import DQNLoss

import torchrl_devicefix
from tests.objectives import zoo
from tests.stock import stock_torchrl

pytestmark = pytest.mark.filterwarnings("ignore")
OPTIMIZERS = {
    name: getattr(torch.optim, name)
    for name in ("Adam", "AdamW", "NAdam", "RAdam", "ASGD", "Adagrad", "Adadelta", "RMSprop", "Rprop", "LBFGS")
} | {"SGD": lambda weights, lr: torch.optim.SGD(weights, lr, momentum=0.9)}


def made(name="Adam", kind=DQNLoss):
    torch.manual_seed(0)
    loss = kind(zoo.greedy(nn.Linear(zoo.OBS, zoo.ACT)), action_space="one-hot")
    return loss, OPTIMIZERS[name](loss.parameters(), lr=0.01, **({"max_iter": 2} if name == "LBFGS" else {}))


def step(loss, optimizer):
    weight = next(loss.parameters())
    batch = zoo.batch_for("DQNLoss").apply(lambda leaf: leaf.to(weight.dtype) if leaf.is_floating_point() else leaf)

    def closure():
        optimizer.zero_grad()
        (value := loss(batch.to(weight.device))["loss"]).backward()
        return value

    optimizer.step(closure)


def trained(name, places, kind=DQNLoss):
    loss, optimizer = made(name, kind)
    for place in places:
        step(nn.ModuleList([loss]).to(place)[0], optimizer)
    return [weight.detach().cpu().float() for weight in loss.parameters()]


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer_goes_on(name, accelerator):
    with stock_torchrl():
        expected = trained(name, ["cpu"] * 5)
    torch.testing.assert_close(trained(name, ["cpu"] * 5), expected, rtol=0, atol=0)
    torch.testing.assert_close(trained(name, ["cpu", accelerator, "cpu", torch.float64, torch.float32]), expected)


@pytest.mark.fixes("losses.optimizers", raises=RuntimeError, match="device|dtype")
@pytest.mark.parametrize("cast", [False, True])
def test_a_state_that_was_only_loaded_follows_too(cast, accelerator):
    step(*(saved := made()))
    loss, optimizer = made()
    loss.load_state_dict(saved[0].state_dict())
    optimizer.load_state_dict(copy.deepcopy(saved[1].state_dict()))
    step(loss.to(torch.float64 if cast else accelerator), optimizer)
    torch.testing.assert_close([weight.cpu().float() for weight in loss.parameters()], trained("Adam", ["cpu"] * 2))


@settings(max_examples=15)
@given(st.lists(st.sampled_from(["step", "there", "back", "network first", "copy"]), max_size=8))
def test_any_order_of_moves_and_steps(accelerator, events):
    loss, optimizer = made()
    for event in [*events, "step"]:
        if event == "step":
            step(loss, optimizer)
        elif event == "copy":
            loss, optimizer = copy.deepcopy((loss, optimizer))
        else:
            if event == "network first":
                loss.value_network.to(accelerator)
            loss.to("cpu" if event == "back" else accelerator)
    expected = trained("Adam", ["cpu"] * (events.count("step") + 1))
    torch.testing.assert_close([weight.cpu() for weight in loss.parameters()], expected)


def test_the_state_leaves_the_old_device_at_once_and_other_state_stays(accelerator):
    loss, _ = made()
    other = nn.Linear(1, 1)
    optimizer = torch.optim.Adam([*loss.parameters(), *other.parameters()])
    other.weight.grad = torch.ones(1, 1)
    optimizer.step()
    step(loss, optimizer)
    theirs = optimizer.state[other.weight]["exp_avg"]
    other.double()
    loss.to(accelerator)
    assert all(optimizer.state[weight]["exp_avg"].device == accelerator for weight in loss.parameters())
    assert optimizer.state[other.weight]["exp_avg"] is theirs


class MasterWeights(torch.optim.Optimizer):
    def step(self):
        for weight in self.param_groups[0]["params"]:
            self.state[weight].setdefault("master", weight.detach().float())


def test_a_state_in_higher_precision_keeps_it(accelerator):
    loss = made()[0].bfloat16()
    optimizer = MasterWeights(loss.parameters(), {})
    optimizer.step()
    loss.to(accelerator)
    assert {(state["master"].device, state["master"].dtype) for state in optimizer.state.values()} == {
        (accelerator, torch.float32)
    }


def test_the_hooks_go_with_the_swap_and_a_drop_in_brings_its_own(accelerator):
    from torch.optim.optimizer import _global_optimizer_pre_hooks

    with stock_torchrl():
        assert not _global_optimizer_pre_hooks and not nn.modules.module._global_buffer_registration_hooks
        got = trained("Adam", ["cpu", accelerator], torchrl_devicefix.DQNLoss)
    torch.testing.assert_close(got, trained("Adam", ["cpu"] * 2))


def test_a_compiled_step_follows():
    loss, optimizer = made()
    loss(zoo.batch_for("DQNLoss"))["loss"].backward()
    torch.compile(optimizer.step, backend="eager")()
    loss.double()
    assert {state["exp_avg"].dtype for state in optimizer.state.values()} == {torch.float64}
