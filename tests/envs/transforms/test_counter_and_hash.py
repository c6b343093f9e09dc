"""The count of TrajCounter and the table of Hash."""

import copy

import pytest
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.envs import EnvCreator, Hash, StepCounter, TrajCounter

from tests.collectors.builders import collector_of, through_a_file
from tests.envs.transforms.envs import ticker, used
from tests.stock import stock_torchrl


def counting():
    return ticker(StepCounter(), TrajCounter())


@pytest.mark.fixes("transforms.tallies")
def test_the_count_is_resumed():
    source, target = used(used(counting())), counting()
    target.load_state_dict(source.state_dict())
    assert target.reset()["traj_count"] == 2


def test_the_count_and_the_episode_go_on_inside_a_module():
    source, target = used(counting()), counting()
    start = source.reset()
    nn.Sequential(target).load_state_dict(nn.Sequential(source).state_dict())
    assert target.rand_step(start)["next", "traj_count"] == 1
    assert target.reset()["traj_count"] == 2


def test_that_state_loads_on_stock():
    state = used(counting()).state_dict()
    with stock_torchrl():
        assert not any(counting().transform.load_state_dict(state))


@pytest.mark.fixes("transforms.tallies", raises=(TypeError, AttributeError), match="NoneType|__enter__")
def test_a_deep_copy_counts_on_by_itself():
    original = used(counting())
    twin = copy.deepcopy(original)
    assert [env.reset()["traj_count"].item() for env in (twin, twin, original)] == [1, 2, 1]


def test_a_creators_envs_count_together():
    creator = EnvCreator(counting)
    assert [creator().reset()["traj_count"].item() for _ in range(3)] == [1, 2, 3]


@pytest.mark.fixes("transforms.tallies", raises=RuntimeError, match="_repertoire")
def test_hash_loads_its_table():
    source, target = (Hash(["word"], ["hash"], repertoire={}) for _ in range(2))
    hashed = source(TensorDict(word="sun"))["hash"]
    target.load_state_dict(source.state_dict())
    assert target.get_input_from_hash(hashed) == "sun"


IDLE = TensorDictModule(nn.Identity(), ["observation"], ["seen"])


def hashing():
    return ticker(Hash(["observation"], ["hash"], repertoire={}), StepCounter())


@pytest.mark.fixes("transforms.tallies")
@pytest.mark.parametrize("holder", [lambda env: env, lambda env: collector_of(env, IDLE)], ids=["env", "collector"])
def test_the_table_is_resumed_inside_a_compose(holder):
    source, target = used(hashing()), hashing()
    holder(target).load_state_dict(through_a_file(holder(source).state_dict()))
    saved, loaded = (env.transform[0]._repertoire for env in (source, target))
    assert len(saved) > 2 and saved.keys() <= loaded.keys()
    assert all(loaded[key].equal(value) for key, value in saved.items())


def test_stock_loads_a_state_that_has_a_table():
    state = used(hashing()).transform.state_dict()
    with stock_torchrl():
        assert not any(hashing().transform.load_state_dict(state))
