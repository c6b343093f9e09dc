"""Loading into an env with another seed, or of another task."""

import pytest
import torch
from torchrl.collectors import Collector, MultiSyncCollector
from torchrl.envs import DMControlEnv, DMControlWrapper, PendulumEnv, SerialEnv, TransformedEnv, VecNormV2

from tests.collectors.builders import (
    STACKED_ENVS,
    assert_same,
    collector_of,
    counted,
    gaussian_policy,
    linear_policy,
)
from tests.collectors.test_multi_process import IDS, running
from tests.collectors.test_resume import assert_starts_an_episode, take
from tests.evaluation.toys import forking
from tests.stock import stock_torchrl
from tests.trainers.builders import plain_trainer, trained
from torchrl_devicefix.state.seeds import seeds_given


def sweep(make, seeds):
    """The saved run's next batch, and the first batch of a run with each seed that loads its state."""
    take(batches := iter(first := make(0)))
    state, results = first.state_dict(), take(batches, 1)
    first.shutdown()
    for seed in seeds:
        torch.manual_seed(7)
        (loaded := make(seed)).load_state_dict(state)
        results += take(loaded, 1)
        loaded.shutdown()
    return results


@pytest.mark.fixes("envs.seeds", match="differs")
@pytest.mark.parametrize("env", ["single", "serial", "stacked over parallel"])
def test_the_saved_seed_or_none_resumes_and_any_other_is_another_run(env):
    expected, *resumed, one, two = sweep(
        lambda seed: collector_of(STACKED_ENVS[env](), gaussian_policy(4), seed), [0, None, 1, 2]
    )
    assert_same(resumed, [expected] * 2)
    assert len({str(batch["observation"].tolist()) for batch in (expected, one, two)}) == 3


def from_the_suite(seed):
    from dm_control import suite

    return DMControlWrapper(suite.load("cartpole", "swingup", {"random": seed}))


@pytest.mark.parametrize(
    "make",
    [
        lambda seed: DMControlEnv("cartpole", "swingup", seed=seed),
        lambda seed: DMControlEnv("cartpole", "swingup", _seed=seed),
        lambda seed: DMControlEnv("cartpole", "swingup", task_kwargs={"random": seed}),
        from_the_suite,
    ],
)
def test_a_seed_given_to_the_constructor_counts(make):
    expected, same, other = sweep(lambda seed: Collector(make(seed), frames_per_batch=3), [0, 1])
    assert_same([same], [expected])
    assert torch.equal(other["position"][0], make(1).reset()["position"])


def test_a_seed_that_an_env_draws_for_itself_does_not_count():
    assert (seeds_given(PendulumEnv()), seeds_given(PendulumEnv(seed=3))) == ((), (3,))


def test_another_run_of_an_env_without_state_in_transforms_has_stocks_data():
    def other():
        torch.manual_seed(0)
        return sweep(lambda seed: collector_of(counted(), gaussian_policy(), seed), [1])[1:]

    with stock_torchrl():
        expected = other()
    assert_same(other(), expected)


def test_a_run_that_was_resumed_without_a_seed_still_belongs_to_the_first_one():
    def make(seed):
        return collector_of(counted(), gaussian_policy(), seed)

    first, second, third = make(3), make(None), make(3)
    second.load_state_dict(first.state_dict())
    take(batches := iter(second))
    third.load_state_dict(second.state_dict())
    streams, expected = torch.get_rng_state(), take(batches)
    torch.set_rng_state(streams)
    assert_same(take(third), expected)


def test_another_run_takes_the_statistics_and_starts_a_clean_episode():
    def make(seed):
        norm = VecNormV2(["observation"], out_keys=["normed"])
        return collector_of(STACKED_ENVS["single"]().append_transform(norm), linear_policy(4), seed), norm

    (first, learned), (other, loaded) = make(0), make(1)
    take(first)
    other.load_state_dict(first.state_dict())
    assert torch.equal(loaded._loc["observation"], learned._loc["observation"])
    assert_starts_an_episode(other)


@forking()
def test_workers_that_are_handed_one_state_collect_different_data():
    with running(MultiSyncCollector, counted, gaussian_policy()) as first:
        take(batches := iter(first))
        state, (expected,) = first.state_dict(), take(batches, 1)
    with running(MultiSyncCollector, counted, gaussian_policy(), seed=None) as loaded:
        loaded.load_state_dict({**state, "worker1": state["worker0"]})
        (batch,) = take(loaded, 1)
    assert_same([batch[0]], [expected[0]], ignore=IDS)
    assert not torch.equal(batch[0]["observation"], batch[1]["observation"])


@pytest.mark.filterwarnings("ignore")
def test_a_trainer_with_another_seed_keeps_its_own_global_stream(tmp_path):
    trained(plain_trainer(save_trainer_file=tmp_path / "run"))
    other = plain_trainer(32, seed=1)
    before = torch.get_rng_state()
    other.load_from_file(tmp_path / "run")
    assert torch.equal(torch.get_rng_state(), before) and other.collected_frames == 16


@pytest.mark.parametrize("batch", [lambda make: make(), lambda make: SerialEnv(2, make)], ids=["single", "serial"])
def test_a_sibling_task_takes_the_weights_and_statistics_and_says_so(batch):
    def make(task):
        env = batch(lambda: TransformedEnv(DMControlEnv("walker", task), VecNormV2(["velocity"])))
        policy = linear_policy(9, in_keys=["velocity"])
        policy.module = torch.nn.Linear(9, 6, dtype=torch.float64)
        return collector_of(env, policy, None)

    walking, running = make("walk"), make("run")
    take(walking)
    with pytest.warns(UserWarning, match="starts a new episode.*walker-walk.*walker-run"):
        running.load_state_dict(state := walking.state_dict())
    for key in ("policy_state_dict", "env_state_dict"):
        torch.testing.assert_close(running.state_dict()[key], state[key], rtol=0, atol=0)
    take(running, 1)
    physics = (running.env._envs[0] if running.env.batch_size else running.env).physics
    assert physics.data.time == pytest.approx(0.025 * running.frames_per_batch)
