"""State moves between compiled and uncompiled networks. Nothing here runs a compiled one."""

import itertools

import pytest
import torch
from torch import nn
from torchrl.collectors import Collector, MultiSyncCollector
from torchrl.envs import GymEnv
from torchrl.modules import Actor
from torchrl.objectives import SACLoss
from torchrl.trainers import Trainer

from tests.objectives import zoo

pytestmark = pytest.mark.filterwarnings("ignore")
PLACES = ["nowhere", "layers", "network", "all"]
PAIRS = list(itertools.permutations(PLACES, 2))
MISFIT = {"raises": RuntimeError, "match": "_orig_mod"}


def compiled_if(condition, module):
    return torch.compile(module, backend="eager") if condition else module


def sac(place):
    critic = zoo.critic()
    critic.module = compiled_if(place == "layers", critic.module)
    return compiled_if(place == "all", SACLoss(zoo.policy(), compiled_if(place == "network", critic)))


def same(first, second):
    return all(torch.equal(*pair) for pair in zip(first.parameters(), second.parameters(), strict=True))


@pytest.mark.fixes("losses.compiled_state", **MISFIT)
@pytest.mark.parametrize("in_a_parent", [False, True])
def test_a_loss_loads_from_one_that_is_compiled_elsewhere(in_a_parent):
    for saved, loading in PAIRS:
        source, loss = sac(saved), sac(loading)
        source.make_value_estimator(gamma=0.5)
        writer, reader = (nn.ModuleList([one]) if in_a_parent else one for one in (source, loss))
        keys = list(state := writer.state_dict())
        reader.load_state_dict(state)
        assert same(source, loss) and loss.value_estimator.gamma == 0.5 and list(state) == keys


def test_a_state_that_does_not_fit_otherwise_is_still_refused():
    loss, state = sac("nowhere"), sac("layers").state_dict()
    before = [weight.clone() for weight in loss.parameters()]
    state["qvalue_network_params.module._orig_mod.9.weight"] = torch.ones(1)
    with pytest.raises(RuntimeError, match=r"9\.weight"):
        loss.load_state_dict(state)
    assert all(map(torch.equal, before, loss.parameters()))


def policy(place):
    layer = compiled_if(place == "layers", nn.Linear(3, 1))
    return compiled_if(place == "all", layer if place == "network" else Actor(layer))


def collector(place, **options):
    return Collector(GymEnv("Pendulum-v1"), actor := policy(place), frames_per_batch=2, **options), actor


@pytest.mark.fixes("collectors.compiled_state", **MISFIT)
def test_a_collector_loads_from_one_that_is_compiled_elsewhere():
    for saved, loading in itertools.permutations(["nowhere", "layers", "all"], 2):
        (source, trained), (fresh, actor) = collector(saved), collector(loading)
        fresh.load_state_dict(source.state_dict())
        assert same(trained, actor) and "load_state_dict" not in vars(actor)


def test_the_policy_that_a_collector_has_copied_loads_too(accelerator):
    (source, trained), (fresh, actor) = (collector(one, policy_device=accelerator) for one in ("layers", "nowhere"))
    nn.init.ones_(trained.module.weight)  # it has learnt since the copy was made
    fresh.load_state_dict(source.state_dict())
    assert same(trained, actor)


@pytest.mark.parametrize(("saved", "loading"), [("layers", "nowhere"), ("nowhere", "layers")])
def test_workers_load_too(saved, loading, forked):
    actors = [policy(saved), policy(loading)]
    source, fresh = (MultiSyncCollector([lambda: GymEnv("Pendulum-v1")], one, frames_per_batch=2) for one in actors)
    try:
        fresh.load_state_dict(source.state_dict())
        assert same(*actors)
        fresh.update_policy_weights_(newer := policy(saved))
        held = fresh.state_dict()["worker0"]["policy_state_dict"].values()
        assert all(map(torch.equal, held, newer.parameters()))
    finally:
        source.shutdown()
        fresh.shutdown()


@pytest.mark.parametrize(("given", "held"), [("all", "nowhere"), ("nowhere", "layers")])
@pytest.mark.parametrize("form", [lambda module: module, lambda module: module.state_dict()], ids=["module", "dict"])
def test_an_update_of_the_weights_may_be_compiled_elsewhere(given, held, form):
    fresh, actor = collector(held)
    fresh.update_policy_weights_(form(trained := policy(given)))
    assert same(trained, actor)


@pytest.mark.fixes("losses.compiled_state", "collectors.compiled_state", **MISFIT)
@pytest.mark.parametrize(("saved", "loading"), [("all", "nowhere"), ("nowhere", "all"), ("layers", "nowhere")])
def test_a_trainer_loads_from_one_that_is_compiled_elsewhere(saved, loading):
    def trainer(place):
        (source, actor), loss = collector(place), sac(place)
        options = {"total_frames": 2, "frame_skip": 1, "optim_steps_per_batch": 1, "progress_bar": False}
        return Trainer(
            collector=source, loss_module=loss, optimizer=torch.optim.Adam(loss.parameters()), **options
        ), actor

    (source, trained), (fresh, actor) = trainer(saved), trainer(loading)
    fresh.load_state_dict(source.state_dict())
    assert same(source.loss_module, fresh.loss_module) and same(trained, actor)
