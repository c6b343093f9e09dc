import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict.nn import TensorDictSequential
from torchrl.data import Bounded
from torchrl.envs import (
    CatFrames,
    DMControlEnv,
    InitTracker,
    RandomTruncationTransform,
    SerialEnv,
    TransformedEnv,
    VecNormV2,
)
from torchrl.modules import EGreedyModule, OrnsteinUhlenbeckProcessModule

from tests.collectors.builders import (
    STACKED_ENVS,
    Drift,
    HiddenDrift,
    assert_same,
    collector_of,
    counted,
    gaussian_policy,
    linear_policy,
    parallel,
    stacked,
    through_a_file,
)
from tests.stock import stock_torchrl

fixes = pytest.mark.fixes


def take(collector, count=2):
    return list(itertools.islice(collector, count))


def check_resumes(make, make_resumed=None):
    """``make`` takes a seed. The resumed collector is given none, so only the state can make it agree."""
    torch.manual_seed(0)
    first = make(0)
    batches = iter(first)
    take(batches)
    state = through_a_file(first.state_dict())
    expected = take(batches, 3)
    first.shutdown()
    torch.manual_seed(1)
    resumed = (make_resumed or make)(None)
    resumed.load_state_dict(state)
    try:
        assert_same(take(resumed, 3), expected)
    finally:
        resumed.shutdown()


@fixes("collectors.resume", match="differs")
@pytest.mark.parametrize("env", [name for name in STACKED_ENVS if name != "stacked over parallel"])
def test_a_resumed_run_is_the_same_run(env):
    check_resumes(lambda seed: collector_of(STACKED_ENVS[env](), gaussian_policy(4), seed))


@fixes("collectors.resume", raises=ValueError, match="does not have state_dict")
def test_without_a_policy():
    check_resumes(lambda seed: collector_of(stacked(), None, seed))


@pytest.mark.parametrize("batch", [lambda make: make(), parallel], ids=["single", "parallel"])
def test_dm_control_with_frame_stacks(batch):
    def make():
        env = DMControlEnv("cartpole", "swingup", time_limit=0.11)
        return TransformedEnv(env, CatFrames(N=3, dim=-1, in_keys=["position"]))

    check_resumes(lambda seed: collector_of(batch(make), None, seed))


@pytest.mark.parametrize(
    "options",
    [{"init_random_frames": 24}, {"use_buffers": False}, {"trajs_per_batch": 1, "traj_format": "cat"}],
    ids=str,
)
def test_other_options(options):
    check_resumes(lambda seed: collector_of(SerialEnv(2, counted), gaussian_policy(), seed, **options))


@pytest.mark.parametrize("argument", ["policy_device", "env_device"])
def test_unfinished_trajectories_whose_entries_are_on_two_devices(sim, argument):
    options = {"trajs_per_batch": 1, "traj_format": "cat", argument: sim}
    check_resumes(lambda seed: collector_of(SerialEnv(2, counted), linear_policy(), seed, **options))


@pytest.mark.parametrize("batch", [lambda make: make(), parallel], ids=["single", "parallel"])
def test_transforms_with_statistics_and_random_horizons(batch):
    def make():
        env = counted().append_transform(RandomTruncationTransform(1, 4, prob=1.0))
        return env.append_transform(VecNormV2(["observation"]))

    check_resumes(lambda seed: collector_of(batch(make), linear_policy(), seed))


def test_exploration_noise_goes_on():
    def make(seed):
        noise = OrnsteinUhlenbeckProcessModule(Bounded(-1, 1, (1,)), annealing_num_steps=100)
        env, policy = counted().append_transform(InitTracker()), TensorDictSequential(linear_policy(), noise)
        return collector_of(env, policy, seed, post_collect_hook=lambda batch: noise.step(batch.numel()))

    check_resumes(make)


def test_the_users_policy_is_restored_with_the_collectors_copy(accelerator):
    def make():
        greedy = EGreedyModule(Bounded(-1, 1, (1,)), eps_init=1.0, eps_end=0.0, annealing_num_steps=10)
        policy = TensorDictSequential(linear_policy(), greedy)
        return policy, collector_of(counted(), policy, policy_device=accelerator)

    (policy, first), (resumed_policy, resumed) = make(), make()
    policy[1].step(3)
    resumed.load_state_dict(first.state_dict())
    assert (resumed.policy[1].eps.item(), resumed_policy[1].eps.item()) == (1.0, pytest.approx(0.7))
    assert torch.equal(resumed_policy[0].module.weight, policy[0].module.weight)


@pytest.mark.parametrize("env", ["single", "stacked over serial"])
def test_a_state_from_another_device(sim, env):
    def on(device):
        return lambda seed: collector_of(STACKED_ENVS[env](), linear_policy(4), seed, device=device)

    check_resumes(on(sim), on(None))
    check_resumes(on("cpu"), on(sim))


@pytest.mark.parametrize("env", ["single", "serial", "stacked over parallel"])
def test_a_state_saved_after_the_last_batch_closed_the_env(env):
    def make(seed, frames):
        torch.manual_seed(seed is None)
        return collector_of(STACKED_ENVS[env](), gaussian_policy(4), seed, total_frames=frames)

    expected = list(make(0, 16))[1:]
    short = make(0, 8)
    list(short)
    state = short.state_dict()
    assert short.env.is_closed
    resumed = make(None, 16)
    resumed.load_state_dict(state)
    assert_same(list(resumed), expected)


@given(st.lists(st.sampled_from(["batch", "save", "roll back", "move to a new collector"]), max_size=10))
def test_any_sequence_of_saves_and_loads_stays_on_the_run(operations):
    def make(seed):
        torch.manual_seed(0)
        policy = gaussian_policy(4)
        return collector_of(stacked(), policy, seed, frames_per_batch=2)

    expected = take(make(0), operations.count("batch") + 1)
    collector, position = make(0), 0
    saved = collector.state_dict(), 0
    for operation in [*operations, "batch"]:
        if operation == "batch":
            assert_same(take(collector, 1), [expected[position]])
            position += 1
        elif operation == "save":
            saved = collector.state_dict(), position
        else:
            collector = collector if operation == "roll back" else make(None)
            collector.load_state_dict(saved[0])
            position = saved[1]


def assert_starts_an_episode(collector):
    first = take(collector, 1)[0][0]
    assert torch.equal(first["observation"][:2], first["observation"][2:]), "not the first frame twice"
    assert torch.equal(first["observation"][2:], first["next", "observation"][:2]), "frames of two episodes"


@fixes("collectors.resume", match="frames of two episodes")
def test_an_env_that_cannot_be_restored_starts_a_clean_episode():
    first, resumed = (collector_of(stacked(HiddenDrift()), linear_policy(4), seed) for seed in (0, 1))
    take(first)
    resumed.load_state_dict(first.state_dict())
    assert_starts_an_episode(resumed)


def test_a_load_that_stock_gets_right_gives_stocks_data():
    def run():
        torch.manual_seed(0)
        first, resumed = (collector_of(HiddenDrift(), gaussian_policy(), seed) for seed in (0, 1))
        take(first)
        resumed.load_state_dict(first.state_dict())
        return take(resumed)

    with stock_torchrl():
        expected = run()
    assert_same(run(), expected)


def test_stock_and_the_plugin_load_each_others_state():
    def make(seed):
        collector = collector_of(stacked(), linear_policy(4), seed)
        take(collector, 1 + seed)
        return collector

    ours = through_a_file(make(1).state_dict())
    with stock_torchrl():
        theirs, on_stock = through_a_file(make(1).state_dict()), make(0)
        on_stock.load_state_dict(ours)
    assert ours.keys() - theirs.keys() == {"devicefix"} and on_stock.stats()["frames"] == 16
    resumed = make(0)
    resumed.load_state_dict(theirs)
    assert resumed.stats()["frames"] == 16
    assert_starts_an_episode(resumed)


def state_of(env, policy):
    collector = collector_of(env, policy)
    take(collector)
    return collector.state_dict()


def without(key):
    return lambda state: {name: value for name, value in state.items() if name != key}


def with_entry(**changes):
    return lambda state: {**state, "devicefix": {**state["devicefix"], **changes}}


def longer_stacks(state):
    frames = {name: value.repeat(2) for name, value in state["env_state_dict"]["worker1"].items()}
    return {**state, "env_state_dict": {**state["env_state_dict"], "worker1": frames}}


DAMAGE = {
    "no counter": (without("frames"), KeyError, "lacks 'frames'"),
    "no policy": (without("policy_state_dict"), KeyError, "lacks 'policy_state_dict'"),
    "cut short": (lambda state: with_entry(data=state["devicefix"]["data"][:-9])(state), ValueError, "truncated"),
    "newer": (with_entry(version=99), ValueError, "format version 99"),
    "no dict": (lambda state: [state], TypeError, "got a list"),
    "other policy": (lambda _: state_of(SerialEnv(2, stacked), gaussian_policy(4)), RuntimeError, "Missing key"),
    "other batch": (lambda _: state_of(SerialEnv(1, stacked), linear_policy(4)), ValueError, "fit"),
    "other nesting": (
        lambda _: state_of(stacked(SerialEnv(3, Drift)).append_transform(VecNormV2(["observation"])), linear_policy(4)),
        ValueError,
        "does not fit this env",
    ),
    "other stacks": (longer_stacks, (RuntimeError, ValueError), "shape|size"),
}


@pytest.mark.parametrize("env", ["serial", "parallel"])
def test_a_state_that_does_not_fit_raises_and_changes_nothing(env):
    good = state_of(SerialEnv(2, stacked), linear_policy(4))
    states = {name: damage(good) for name, (damage, _, _) in DAMAGE.items()}

    def run(attempt):
        torch.manual_seed(0)
        collector = collector_of(STACKED_ENVS[env](), linear_policy(4), init_random_frames=10, frames_per_batch=2)
        batches = []
        for name, (_, error, message) in DAMAGE.items():
            batches += take(collector, 1)
            if attempt:
                with pytest.raises(error, match=message):
                    collector.load_state_dict(states[name])
        batches += take(collector, 1)
        collector.shutdown()
        return batches

    assert_same(run(attempt=True), run(attempt=False))


def test_strict_false_starts_new_episodes_where_the_env_differs():
    resumed = collector_of(SerialEnv(2, counted), linear_policy())
    resumed.load_state_dict(state_of(SerialEnv(3, counted), linear_policy()), strict=False)
    assert resumed.stats()["frames"] == 18
    assert take(resumed, 1)[0]["step_count"][:, 0].eq(0).all()


def test_a_simulation_state_of_arbitrary_objects_is_left_out_with_a_warning():
    class Odd(Drift):
        def get_simulation_state(self):
            return {"solver": range}

    with pytest.warns(UserWarning, match="running episode is left out"):
        assert "devicefix" not in through_a_file(collector_of(Odd()).state_dict())


def test_a_policy_with_a_generator_of_its_own():
    check_resumes(lambda seed: collector_of(stacked(), gaussian_policy(4, generator=int(seed is None)), seed))
