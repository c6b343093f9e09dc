"""Envs as components, and the process's random streams, wherever in the loop the save is."""

import random
import warnings

import numpy as np
import pytest
import torch
from tensordict.nn import TensorDictModule
from torchrl.checkpoint import Checkpoint
from torchrl.collectors import MultiSyncCollector
from torchrl.envs import GymEnv, ParallelEnv, SerialEnv, StepCounter

from tests.collectors.builders import Drift, collector_of
from tests.stock import stock_torchrl
from torchrl_devicefix.state.resume_warning import ResumeWarning

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("forked")]


def pendulum():
    return GymEnv("Pendulum-v1")


ENVS = {
    "plain": pendulum,
    "transformed": lambda: pendulum().append_transform(StepCounter(5)),
    "serial": lambda: SerialEnv(2, pendulum),
    "parallel": lambda: ParallelEnv(2, pendulum).append_transform(StepCounter(5)),
}


def seeded(kind, seed=1):
    (env := ENVS[kind]()).set_seed(seed)
    return env


# Stock's save ends the workers of a ParallelEnv. Which error follows depends on how soon they are gone.
@pytest.mark.fixes("checkpoint.envs", raises=(AssertionError, RuntimeError, EOFError, ConnectionError))
@pytest.mark.parametrize(("kind", "format"), [*((kind, "directory") for kind in ENVS), ("transformed", "archive")])
def test_an_env_in_a_checkpoint_goes_on(kind, format, tmp_path):
    first, resumed = seeded(kind), seeded(kind)
    try:
        first.rollout(3)
        with warnings.catch_warnings():
            warnings.simplefilter("error", ResumeWarning)
            Checkpoint(eval_env=resumed).load(Checkpoint(eval_env=first, format=format).save(tmp_path / "run"))
        assert torch.equal(first.reset()["observation"], resumed.reset()["observation"])
    finally:
        first.close(), resumed.close()


def test_an_env_loads_in_both_directions(tmp_path):
    Checkpoint(env=seeded("transformed")).save(tmp_path / "ours")
    with stock_torchrl():
        assert Checkpoint(env=seeded("transformed")).load(tmp_path / "ours").loaded == {"env"}
        Checkpoint(env=seeded("transformed")).save(tmp_path / "stocks")
    with pytest.warns(ResumeWarning, match="holds no simulation"):
        Checkpoint(env=seeded("transformed")).load(tmp_path / "stocks")


def test_a_failed_load_leaves_the_env_as_it_was(tmp_path):
    (first := seeded("plain")).rollout(3)
    Checkpoint(env=first, net=torch.nn.Linear(1, 1)).save(tmp_path / "run")
    with pytest.raises(RuntimeError, match="net"):
        Checkpoint(env=(env := seeded("plain")), net=torch.nn.Linear(2, 2)).load(tmp_path / "run")
    assert torch.equal(env.reset()["observation"], seeded("plain").reset()["observation"])


def noise():
    return torch.rand(1)


def build(seed=0, workers=False):
    torch.manual_seed(seed)
    policy = TensorDictModule(noise, [], ["action"])
    return (
        MultiSyncCollector([Drift], policy, frames_per_batch=2)
        if workers
        else collector_of(Drift(), policy, frames_per_batch=2)
    )


def train_and_collect(collector):
    return [
        torch.rand(1).item(),
        np.random.rand(),
        random.random(),
        collector.next()["action"].tolist(),
        np.random.rand(),
    ]


@pytest.mark.fixes("collectors.resume")
@pytest.mark.parametrize("workers", [False, True])
def test_a_save_between_collecting_and_training(workers, tmp_path):
    (first := build(workers=workers)).next()
    Checkpoint(collector=first).save(tmp_path / "run")
    expected, resumed = train_and_collect(first), build(workers=workers)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", ResumeWarning)
            Checkpoint(collector=resumed).load(tmp_path / "run")
            assert train_and_collect(resumed) == expected
    finally:
        first.shutdown(), resumed.shutdown()


def test_a_checkpoint_leaves_the_stream_of_a_script_with_another_seed(tmp_path):
    Checkpoint(collector=build()).save(tmp_path / "run")
    resumed, before = build(seed=1), torch.get_rng_state()
    Checkpoint(collector=resumed).load(tmp_path / "run")
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(("draw", "name"), [(noise, "torch's"), (np.random.rand, "NumPy's"), (random.random, "Python")])
def test_drawing_between_a_bare_load_and_the_first_batch_is_told(draw, name):
    (first := build()).next()
    state = first.state_dict()
    train_and_collect(first)
    (resumed := build()).load_state_dict(state)
    draw()
    with pytest.warns(ResumeWarning, match=name):
        resumed.next()


def test_a_stream_that_was_put_back_counts_as_untouched():
    (first := build()).next()
    state, expected = first.state_dict(), first.next()["action"].tolist()
    (resumed := build()).load_state_dict(state)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(7)
    assert resumed.next()["action"].tolist() == expected
