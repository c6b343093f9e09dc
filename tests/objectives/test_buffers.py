"""Buffers in targets, and buffers that a network reassigns."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torchrl.objectives import DDPGLoss, DQNLoss, HardUpdate, SACLoss, SoftUpdate, TargetNetUpdater
from torchrl.objectives.value import TD0Estimator

from tests.objectives import zoo
from tests.stock import stock_torchrl

pytestmark = pytest.mark.filterwarnings("ignore")


class InPlace(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.register_buffer("mean", torch.zeros(size))

    def next_mean(self, x):
        return 0.5 * self.mean + 0.5 * x.detach().mean(0)

    def forward(self, x):
        self.mean.copy_(self.next_mean(x))
        return x - self.mean


class Reassigns(InPlace):
    def forward(self, x):
        self.mean = self.next_mean(x)
        return x - self.mean


class OwnRule(TargetNetUpdater):
    def _step(self, source, target):
        target.data.mul_(0.7).add_(source.data * 0.3)


def dqn(*layers, **options):
    return DQNLoss(zoo.greedy(nn.Sequential(*layers, nn.Linear(zoo.OBS, zoo.ACT))), action_space="one-hot", **options)


def target(loss, name):
    return loss.target_value_network_params["module", "0", "module", "0", name]


UPDATERS = {
    "soft": (lambda loss: SoftUpdate(loss, tau=0.25), 0.25),
    "hard": (lambda loss: HardUpdate(loss, value_network_update_interval=1), 1.0),
    "own rule": (OwnRule, 0.3),
}


@pytest.mark.fixes("losses.target_buffers")
@pytest.mark.parametrize("kind", UPDATERS)
def test_statistics_move_by_the_rule_of_the_weights_and_counts_are_copied(kind, accelerator):
    make, share = UPDATERS[kind]
    loss = dqn(norm := nn.BatchNorm1d(zoo.OBS)).to(accelerator)
    updater = make(loss)
    loss.value_network_params["module", "0", "module", "0", "running_mean"].fill_(8)
    loss.value_network_params["module", "0", "module", "0", "num_batches_tracked"].fill_(3)
    updater.step()
    torch.testing.assert_close(target(loss, "running_mean").cpu(), torch.full((norm.num_features,), 8 * share))
    assert target(loss, "num_batches_tracked") == 3


def test_a_hard_update_waits_for_its_turn_and_a_compiled_one_carries_too():
    loss = dqn(norm := nn.LazyBatchNorm1d())
    updater = HardUpdate(loss, value_network_update_interval=2)
    loss(zoo.batch_for("DQNLoss"))
    norm.running_mean.fill_(8)
    updater.step()
    assert (target(loss, "running_mean") != 8).all()
    torch.compile(updater.step, backend="eager", fullgraph=True)()
    assert (target(loss, "running_mean") == 8).all()


class Bounds(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("high", torch.tensor([0.123456, torch.inf, 7.7]))

    def forward(self, x):
        return torch.minimum(x, self.high)


@pytest.mark.parametrize("kind", UPDATERS)
@pytest.mark.parametrize("name", ["constants", "shared trunk"])
def test_a_run_without_statistics_is_as_on_stock(kind, name):
    def run():
        torch.manual_seed(0)
        if name == "shared trunk":
            trunk = zoo.Module(nn.Linear(zoo.OBS, zoo.OBS), ["observation"], ["hidden"])
            actor = zoo.head(nn.Linear(zoo.OBS, zoo.ACT), [], ["action"], trunk)
            critic = zoo.head(nn.Bilinear(zoo.OBS, zoo.ACT, 1), ["action"], ["state_action_value"], trunk)
            loss = DDPGLoss(actor, critic)
        else:
            loss = dqn(Bounds())
        updater, optimizer = UPDATERS[kind][0](loss), torch.optim.Adam(loss.parameters(), 0.1)
        for _ in range(3):
            update(loss, optimizer, updater)
        return tensors(loss)

    with stock_torchrl():
        expected = run()
    torch.testing.assert_close(run(), expected, rtol=0, atol=0)


def tensors(loss):
    return {key: value.cpu() for key, value in loss.state_dict().items() if isinstance(value, torch.Tensor)}


def update(loss, optimizer, updater):
    device = next(loss.parameters()).device
    losses = loss(zoo.batch_for(type(loss).__name__).to(device))
    optimizer.zero_grad()
    sum(value for key, value in losses.items() if key.startswith("loss")).backward()
    optimizer.step()
    if updater is not None:
        updater.step()


class Joined(nn.Sequential):
    def forward(self, *inputs):
        return super().forward(torch.cat(inputs, -1))


def networks(layer, outputs=zoo.ACT, *tail):
    actor = Joined(nn.Linear(zoo.OBS, outputs), layer(outputs), *tail)
    critic = Joined(nn.Linear(zoo.OBS + zoo.ACT, 2), layer(2), nn.Linear(2, 1))
    return actor, zoo.head(critic, ["action"], ["state_action_value"])


def ddpg(layer):
    actor, critic = networks(layer)
    return DDPGLoss(zoo.head(actor, [], ["action"]), critic)


def sac(layer, **options):
    actor, critic = networks(layer, 2 * zoo.ACT, zoo.LocAndScale())
    return SACLoss(zoo.stochastic(zoo.head(actor, [], ["loc", "scale"])), critic, **options)


LOSSES = {
    "target": lambda layer: dqn(layer(zoo.OBS), double_dqn=True),
    "no target": lambda layer: dqn(layer(zoo.OBS), delay_value=False),
    "stateless copy": ddpg,
    "ensemble": sac,
    "ensemble in turn": lambda layer: sac(layer, deactivate_vmap=True),
}


def history(name, layer, events, device="cpu"):
    torch.manual_seed(0)
    loss = LOSSES[name](layer)
    parts = loss, torch.optim.SGD(loss.parameters(), 0.1), None if name == "no target" else SoftUpdate(loss, tau=0.25)
    for event in events:
        loss = parts[0]
        policy = loss.value_network if isinstance(loss, DQNLoss) else loss.actor_network
        if event == "update":
            update(*parts)
        elif event == "act":
            with torch.no_grad():
                policy(zoo.batch_for("DQNLoss").to(next(loss.parameters()).device))
        elif event == "move":
            loss.to(device)
        elif event == "load":
            loss.load_state_dict(copy.deepcopy(loss.state_dict()))
        else:
            parts = copy.deepcopy(parts)
    return tensors(parts[0]), {key: value.cpu() for key, value in policy.state_dict().items()}


@pytest.mark.fixes("losses.reassigned_buffers")
@pytest.mark.parametrize("name", LOSSES)
def test_reassigning_a_buffer_is_like_changing_it_in_place(name):
    events = ["update", "act", "update", "update", "act"]
    torch.testing.assert_close(history(name, Reassigns, events), history(name, InPlace, events))


@settings(max_examples=15)
@given(
    name=st.sampled_from(["target", "no target", "stateless copy"]),
    events=st.lists(st.sampled_from(["update", "act", "move", "load", "copy"]), max_size=6),
)
def test_it_is_so_after_any_events(name, events, accelerator):
    events = [*events, "update"]
    torch.testing.assert_close(history(name, Reassigns, events, accelerator), history(name, InPlace, events))


def test_two_losses_and_a_pickle_follow_one_network_and_none_is_kept_alive():
    first = dqn(Reassigns(zoo.OBS))
    first, second = pickle.loads(pickle.dumps((first, DQNLoss(first.value_network, action_space="one-hot"))))
    with torch.inference_mode():
        first.value_network(zoo.batch_for("DQNLoss"))
    first(zoo.batch_for("DQNLoss"))["loss"].backward()
    key = "module", "0", "module", "0", "mean"
    assert torch.equal(second.value_network_params[key], first.value_network.get_buffer(".".join(key)))
    gone, first = weakref.ref(first), None
    gc.collect()
    assert gone() is None


def test_a_buffer_may_change_its_shape():
    loss = dqn(layer := InPlace(1))
    updater = SoftUpdate(loss, tau=0.25)
    layer.mean = torch.ones(zoo.OBS)
    updater.step()
    assert torch.equal(target(loss, "mean"), torch.ones(zoo.OBS))


def test_a_loss_and_an_estimator_still_compile_to_one_graph():
    loss, batch = dqn(InPlace(zoo.OBS)), zoo.batch_for("DQNLoss")
    expected = copy.deepcopy(loss)(batch.copy())["loss"]
    assert torch.compile(loss, backend="eager", fullgraph=True)(batch.copy())["loss"] == expected
    estimator = TD0Estimator(gamma=0.9, value_network=zoo.latent_value(), deactivate_vmap=True)
    batch["next", "state"] = batch["observation"]
    compiled = torch.compile(estimator.value_estimate, backend="eager", fullgraph=True)
    assert torch.equal(compiled(batch.copy()), estimator.value_estimate(batch.copy()))


@pytest.mark.fixes("losses.reassigned_buffers")
def test_a_reassignment_in_compiled_code_is_like_a_change_in_place():
    def means(layer, wrap):
        torch.manual_seed(0)
        loss = dqn(network := layer(zoo.OBS))
        params = loss.value_network_params["module", "0", "module", "0"]

        def in_a_block(x):
            with params.data.to_module(network):
                return network(x)

        wrap(network)(torch.randn(2, zoo.OBS))
        after_acting = params["mean"].clone()
        wrap(in_a_block)(torch.randn(2, zoo.OBS))
        return after_acting, loss.value_network_params["module", "0", "module", "0", "mean"], network.mean

    torch.compiler.reset()
    compiled = means(Reassigns, lambda function: torch.compile(function, backend="eager"))
    torch.testing.assert_close(compiled, means(InPlace, lambda function: function))


def test_one_graph_that_reassigns_still_runs_and_warns():
    torch.compiler.reset()
    _loss = dqn(network := Reassigns(zoo.OBS))
    with pytest.warns(UserWarning, match="Reassigns reassigns its buffer 'mean' under fullgraph"):
        torch.compile(network, backend="eager", fullgraph=True)(torch.ones(2, zoo.OBS))
    assert (network.mean == 0.5).all()


def test_other_assignments_break_no_graph():
    class Counts(InPlace):
        def forward(self, x):
            self.mean += 1
            self.mean = self.mean.to(x.device)
            return x - self.mean

    class InNoLoss(Reassigns):
        pass

    torch.compiler.reset()
    _loss = dqn(counts := Counts(zoo.OBS))
    report = torch._dynamo.explain(nn.Sequential(counts, InNoLoss(zoo.OBS), nn.ReLU()))(torch.ones(2, zoo.OBS))
    assert report.graph_count == 1
