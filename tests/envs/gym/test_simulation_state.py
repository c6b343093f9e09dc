import io
import logging
import random
import warnings
from dataclasses import dataclass

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import wrappers
from hypothesis import given, settings
from hypothesis import strategies as st
from torchrl.envs import DMControlEnv, GymEnv, GymWrapper

from tests.envs.dm_control.helpers import assert_same, play
from tests.envs.gym.helpers import Drift, assert_resumes, normalised, seeded
from tests.stock import stock_torchrl
from torchrl_devicefix import ResumeWarning

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
FAMILIES = tuple(f"gymnasium.envs.{family}." for family in ("classic_control", "toy_text", "mujoco"))
REGISTERED = [name for name, spec in gymnasium.registry.items() if str(spec.entry_point).startswith(FAMILIES)]


def made(name, seed, **options):
    if name == "Blackjack-v1":  # torchrl cannot read its tuple of observations
        return seeded(GymWrapper(wrappers.FlattenObservation(gymnasium.make(name))), seed)
    try:
        return seeded(GymEnv(name, max_episode_steps=6, **options), seed)
    except ImportError as error:
        pytest.skip(f"Gymnasium cannot build it: {error}")


@pytest.mark.fixes("gym.simulation_state", raises=AttributeError, match="get_simulation_state")
def test_an_episode_goes_on_in_an_env_that_was_never_reset(accelerator):
    source, target = seeded(GymEnv("CartPole-v1", device=accelerator), 0), GymEnv("CartPole-v1", device=accelerator)
    assert_resumes(source, target, after=30)


@pytest.mark.parametrize("name", REGISTERED)
def test_every_registered_env(name):
    source, target = made(name, 0), made(name, 1)
    play(target, 2)
    assert_resumes(source, target)


@pytest.mark.parametrize("name", ["CartPole-v1", "Taxi-v4", "Hopper-v5"])
def test_seeded_results_are_stocks_also_between_saves(name):
    with stock_torchrl():
        env = made(name, 0)
        expected = [play(env, 4) for _ in range(3)]
    env = made(name, 0)
    assert_same([(env.get_simulation_state(), play(env, 4))[1] for _ in range(3)], expected)


def test_contacts_of_a_long_episode():
    assert_resumes(*(seeded(GymEnv("Ant-v5", terminate_when_unhealthy=False), seed) for seed in (0, 1)), 40, 20)


@pytest.mark.parametrize("name", ["Pendulum-v1", "FrozenLake-v1", "InvertedPendulum-v5"])
def test_pixels(name):
    if name != "InvertedPendulum-v5":
        pytest.importorskip("pygame")
    options = {"width": 16, "height": 16} if name == "InvertedPendulum-v5" else {}
    source = seeded(GymEnv(name, from_pixels=True, **options), 0)
    play(source, 4)
    state, expected = source.get_simulation_state(), play(source, 2)
    target = GymEnv(name, from_pixels=True, **options)  # only now, since MuJoCo draws in the newest context
    target.set_simulation_state(state)
    assert_same(play(target, 2), expected)


@pytest.mark.parametrize(
    "wrap",
    [
        wrappers.NormalizeObservation,
        wrappers.NormalizeReward,
        wrappers.TimeAwareObservation,
        lambda env: wrappers.FrameStackObservation(env, 3),
        lambda env: wrappers.DelayObservation(env, 2),
        lambda env: wrappers.MaxAndSkipObservation(env, 2),
        lambda env: wrappers.StickyAction(env, 0.5, (1, 3)),
        lambda env: wrappers.NormalizeObservation(
            wrappers.FrameStackObservation(wrappers.NormalizeObservation(env), 2)
        ),
    ],
)
def test_stateful_wrappers(wrap):
    source, target = (GymWrapper(wrap(gymnasium.make("Pendulum-v1", max_episode_steps=7))) for _ in range(2))
    play(target, 3, target.reset())
    assert_resumes(seeded(source, 0), target, before=9)


def test_episode_statistics_go_on_by_this_process_clock():
    source, target = (GymWrapper(wrappers.RecordEpisodeStatistics(Drift(), length)) for length in (100, 3))
    play(source, 4, source.reset()), target.reset()
    source._env.episode_start_time = 1e12
    target.set_simulation_state(source.get_simulation_state())
    play(target, 2)
    assert (target._env.episode_count, list(target._env.return_queue)) == (2, [3.0, 3.0])
    assert target._env.return_queue.maxlen == 3
    assert 0 <= target._env.time_queue[-1] < 60


@pytest.mark.parametrize("used", ["source", "target"])
def test_an_env_that_ran_before_it_was_wrapped(used):
    envs = {side: gymnasium.make("CartPole-v1") for side in ("source", "target")}
    envs[used].reset(seed=3), envs[used].step(0)
    source, target = map(GymWrapper, envs.values())
    if used == "target":
        source.reset()
    target.set_simulation_state(source.get_simulation_state())
    assert_same(play(target, 25), play(source, 25))


@dataclass
class Body:
    position: float


class Varied(Drift):
    """Holds its state in many ways."""

    episodes = 0

    def __init__(self):
        super().__init__()
        self.body, self.visits, self.own_stream = Body(0.0), {}, None
        self.world = np.zeros(4)
        self.corner = self.world[:2]
        self.tensor, self.generator = torch.zeros(()), torch.Generator().manual_seed(random.getrandbits(16))
        self.starts = gymnasium.spaces.Box(0, 1, (2,))

    def reset(self, **kwargs):
        found = super().reset(**kwargs)
        self.own_stream = self.np_random
        self.episodes += 1
        return found

    def step(self, action):
        _, *rest = super().step(action)
        self.body = Body(self.body.position + self.own_stream.random())
        self.visits[self.steps] = self.visits.get(self.steps, 0) + 1
        self.world += self.starts.sample().sum()
        self.tensor += torch.rand((), generator=self.generator)
        total = self.body.position + self.visits[self.steps] + self.tensor.item() + self.episodes
        return self.position + self.corner + total, *rest


def test_objects_views_tensors_and_streams_of_a_users_env():
    assert_resumes(GymWrapper(Varied()), GymWrapper(Varied()))


def test_a_rollback_to_before_the_first_reset():
    env = GymWrapper(Varied())
    state = env.get_simulation_state()
    play(env, 4, env.reset())
    env.set_simulation_state(state)
    assert (env._env.episodes, env._env.visits, env._env.body.position) == (0, {}, 0)


def test_a_load_leaves_the_global_streams_alone_also_where_the_env_draws_from_them():
    env = GymWrapper(type("Global", (Drift,), {"noise": lambda self: np.random.normal(size=2) + random.random()})())
    env.rollout(2)
    state = env.get_simulation_state()
    np.random.seed(5), random.seed(5)
    env.set_simulation_state(state)
    assert (np.random.rand(), random.random()) == (np.random.RandomState(5).rand(), random.Random(5).random())


@pytest.mark.parametrize("tried_out", [False, True])
def test_configuration_stays_with_the_env_that_loads(tried_out):
    source, target = made("Pendulum-v1", 0, g=3.0), GymEnv("Pendulum-v1", max_episode_steps=9, g=1.6)
    source.unwrapped.l = 5.0
    if tried_out:
        target.check_env_specs()
    target.unwrapped.m = 2.0
    play(source, 2)
    with pytest.warns(
        ResumeWarning, match=r"in PendulumEnv.g, PendulumEnv.m, PendulumEnv.l, TimeLimit._max_episode_steps\."
    ):
        target.set_simulation_state(source.get_simulation_state())
    assert (target.unwrapped.g, target.unwrapped.l, target.unwrapped.m) == (1.6, 1.0, 2.0)
    assert [step["done"].item() for step in play(target, 7)] == [False] * 6 + [True]


def test_a_sweep_over_physics_from_one_state():
    (source := normalised()).rollout(2)
    state = source.get_simulation_state()
    for wind in (1.0, 2.0):
        (env := normalised()).reset()
        env.unwrapped.wind, env._env.update_running_mean = wind, False
        with pytest.warns(ResumeWarning, match="Drift.wind, NormalizeObservation._update_running_mean"):
            env.set_simulation_state(state)
        assert (env.unwrapped.wind, env._env.update_running_mean, env.unwrapped.steps) == (wind, False, 2)


def test_an_edit_after_the_first_step_is_progress():
    env, other = normalised(), normalised()
    env.rollout(2)
    before = env.get_simulation_state()
    env.unwrapped.wind = 1.0
    other.set_simulation_state(env.get_simulation_state())
    env.set_simulation_state(before)
    assert (env.unwrapped.wind, other.unwrapped.wind) == (0.0, 1.0)


class RandomMass(gymnasium.Wrapper):
    def reset(self, **kwargs):
        found = super().reset(**kwargs)
        self.unwrapped.model.body_mass[1] = self.np_random.uniform(1, 9)
        return found


def test_a_model_is_progress_where_the_env_randomises_it():
    source, target = (GymWrapper(RandomMass(gymnasium.make("InvertedPendulum-v5"))) for _ in range(2))
    assert_resumes(source, target)
    (moon := GymWrapper(RandomMass(gymnasium.make("InvertedPendulum-v5")))).reset()
    moon.unwrapped.model.opt.gravity[2] = -1.6
    with pytest.warns(ResumeWarning, match=r"in model.opt.gravity\. "):
        moon.set_simulation_state(source.get_simulation_state())
    assert moon.unwrapped.model.opt.gravity[2] == -1.6
    assert moon.unwrapped.model.body_mass[1] == source.unwrapped.model.body_mass[1]


@settings(max_examples=12)
@given(operations=st.lists(st.sampled_from(["step", "reset", "seed", "save", "load", "move"]), max_size=14))
def test_a_state_leads_to_the_same_future_whatever_came_between(operations):
    env = seeded(normalised(), 0)
    state, future = env.get_simulation_state(), play(env, 4)
    for operation in [*operations, "load"]:
        if operation == "save":
            state, future = env.get_simulation_state(), play(env, 4)
        elif operation in ("load", "move"):
            env = normalised() if operation == "move" else env
            env.set_simulation_state(state)
            assert_same(play(env, 4), future)
        else:
            {"step": lambda: play(env, 1), "reset": env.reset, "seed": lambda: env.set_seed(7)}[operation]()  # noqa: B023


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda state: {**state, "data": state["data"][:-9]}, "truncated or damaged"),
        (lambda state: None, "Expected a simulation state"),
        (lambda state: GymEnv("Acrobot-v1").get_simulation_state(), "saved with a AcrobotEnv"),
        (lambda state: DMControlEnv("cartpole", "balance").get_simulation_state(), "not of a Gymnasium env"),
        (lambda state: normalised(lambda: gymnasium.make("Pendulum-v1")).get_simulation_state(), "NormalizeObs"),
    ],
)
def test_a_bad_state_changes_nothing(spoil, message):
    env, twin = made("Pendulum-v1", 0), made("Pendulum-v1", 0)
    with pytest.raises(ValueError, match=message):
        env.set_simulation_state(spoil(made("Pendulum-v1", 1).get_simulation_state()))
    assert_same(play(env, 8), play(twin, 8))


def test_a_load_that_fails_half_way_changes_nothing():
    env, twin, other = (made("Hopper-v5", seed) for seed in (0, 0, 1))
    other.unwrapped.model.opt.gravity[2] = -1.6
    play(env, 2), play(twin, 2), play(other, 5)
    with warnings.catch_warnings(), pytest.raises(ResumeWarning, match="gravity"):
        warnings.simplefilter("error", ResumeWarning)
        env.set_simulation_state(other.get_simulation_state())
    assert_same(play(env, 8), play(twin, 8))


def test_logs_code_and_weights_are_no_obstacle():
    source, target = Drift(), Drift()
    for core in source, target:
        core.held = [logging.getLogger("env"), io.StringIO(), np, len, lambda: 0, torch.nn.Linear(1, 1), np.dtype(int)]
    assert_resumes(GymWrapper(source), GymWrapper(target))


def test_an_env_that_cannot_be_looked_into_still_runs():
    class Secretive(list):
        def __len__(self):
            raise RuntimeError("keep out")

    core = Drift()
    core.secret = Secretive()
    env = GymWrapper(core)
    assert len(env.rollout(3)) == 3
    with pytest.warns(ResumeWarning, match="keep out"):
        assert env.get_simulation_state()["needs_reset"]


def test_the_state_dict_holds_no_simulation():
    assert not seeded(normalised(), 0).state_dict()
