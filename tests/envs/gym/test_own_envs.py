"""What a user's env draws when it is built, and the large or odd things that it holds."""

import collections
import pickle

import gymnasium
import numpy as np
import pytest
from torchrl.envs import GymWrapper

from torchrl_devicefix.envs.gym.contents import Contents

LARGE = 1 << 18
SAVES = pytest.mark.fixes("gym.simulation_state", raises=AttributeError, match="_simulation_state")


class Holder(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(-1, 1, (1,)), gymnasium.spaces.Discrete(2)

    def __init__(self, held=None):
        self.held = held

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, "f"), {}

    def step(self, action):
        return np.zeros(1, "f"), 0.0, False, False, {}


class Maze(Holder):
    def __init__(self, walls=3, reach=(1, 2)):
        self.count, self.reach, stream = walls, reach, np.random.default_rng()
        angle = stream.uniform(0, 6)
        self.goal = np.array([np.cos(angle), np.sin(angle)])
        self._build(stream)

    def _build(self, stream):
        self.walls = [float(stream.random()) for _ in range(self.count)]


class Eroding(Holder):
    def step(self, action):
        self.held[1] -= 1
        return super().step(action)


class Scaling(Holder):
    def step(self, action):
        np.multiply(self.held, 2, out=self.held)
        return super().step(action)


def started(core, steps=0):
    (env := GymWrapper(core)).reset()
    if steps:
        env.rollout(steps)
    return env


@SAVES
def test_what_the_constructor_drew_is_loaded_and_its_arguments_stay():
    saved, loading = Maze(), Maze(reach=(3, 4))
    started(loading).set_simulation_state(started(saved, 2).get_simulation_state())
    assert (loading.goal.tolist(), loading.walls, loading.reach) == (saved.goal.tolist(), saved.walls, (3, 4))


def test_an_env_that_was_built_with_other_constants_keeps_its_draws():
    walls = list((loading := Maze(walls=5)).walls)
    started(loading).set_simulation_state(started(Maze(), 2).get_simulation_state())
    assert loading.walls == walls


@SAVES
def test_a_large_value_that_changed_after_the_save_is_rolled_back():
    state = (env := started(core := Eroding(np.ones(LARGE)))).get_simulation_state()
    env.rollout(2)
    env.set_simulation_state(state)
    assert core.held.sum() == LARGE


def test_one_of_which_there_is_no_copy_stops_the_load():
    state = (env := started(core := Scaling(np.ones(LARGE)))).get_simulation_state()
    env.rollout(2)
    with pytest.raises(ValueError, match="held has changed and is too large"):
        env.set_simulation_state(state)
    assert core.held[0] == 4


def test_a_data_set_that_the_script_swapped_before_the_first_step_stays():
    env = started(core := Holder(np.ones(LARGE)))
    core.held = other = np.full(LARGE, 2.0)
    env.rollout(2)
    env.set_simulation_state(started(Holder(np.ones(LARGE)), 2).get_simulation_state())
    assert core.held is other


def test_an_env_with_very_many_items_is_looked_through_once_and_still_resumes(monkeypatch):
    cores, settings, looks = [Eroding(list(range(30_000))) for _ in range(2)], Contents.settings, []
    monkeypatch.setattr(Contents, "settings", lambda self: looks.append(1) or settings(self))
    saved = started(cores[0], 2)
    assert len(looks) == 1
    started(cores[1], 5).set_simulation_state(saved.get_simulation_state())
    assert cores[1].held == cores[0].held


def test_a_data_set_of_many_arrays_is_not_copied():
    core = Holder({f"day{day}": np.ones(1 << 13) for day in range(64)})
    assert len(pickle.dumps(started(core, 2))) < 1.1 * len(pickle.dumps(core))


class Rebuilt(Holder, gymnasium.utils.EzPickle):
    def __init__(self):
        gymnasium.utils.EzPickle.__init__(self)
        self.held = collections.defaultdict(lambda: 7)


def test_an_env_that_leaves_a_lambda_out_of_its_pickle_still_pickles():
    assert pickle.loads(pickle.dumps(started(Rebuilt(), 2)))._env.held["new"] == 7
