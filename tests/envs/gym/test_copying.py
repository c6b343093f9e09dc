import copy
import pickle
import threading
from multiprocessing.context import set_spawning_popen

import pytest
from gymnasium.envs.mujoco.inverted_pendulum_v5 import InvertedPendulumEnv
from torchrl.envs import GymEnv, GymWrapper, StepCounter, TransformedEnv

from tests.envs.dm_control.helpers import assert_same, play
from tests.envs.gym.helpers import seeded
from tests.stock import stock_torchrl


@pytest.mark.fixes("gym.copies")
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
@pytest.mark.parametrize("name", ["Hopper-v5", "ALE/Pong-v5"])
def test_a_copy_goes_on_from_the_original(name, duplicate):
    pytest.importorskip("ale_py" if name.startswith("ALE") else "mujoco")
    env = seeded(GymEnv(name, max_episode_steps=6), 0)
    play(env, 4)
    assert_same(play(duplicate(env), 8), play(env, 8))


def test_a_copy_has_the_users_edits_and_a_simulation_of_its_own():
    env = seeded(TransformedEnv(GymEnv("InvertedPendulum-v5"), StepCounter()), 0)
    env.unwrapped.model.opt.gravity[2], env.unwrapped.model.body_mass[1], env.unwrapped.frame_skip = -1.6, 3, 1
    twin = copy.deepcopy(env)
    assert_same(twin.base_env.get_simulation_state() and play(twin.base_env, 5), play(env.base_env, 5))
    assert twin.unwrapped.mujoco_renderer.data is twin.unwrapped.data is not env.unwrapped.data
    assert copy.copy(env.base_env).unwrapped is env.unwrapped


class Signalling(InvertedPendulumEnv):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.stepped, self.steps = threading.Event(), threading.Semaphore(0)

    def step(self, action):
        self.stepped.set(), self.steps.release()
        return super().step(action)


@pytest.mark.fixes("gym.copies")
def test_a_copy_goes_on_although_the_env_has_sent_signals():
    env = seeded(GymWrapper(Signalling()), 0)
    play(env, 4)
    assert_same(play(copy.deepcopy(env), 8), play(env, 8))


def test_a_pickle_loads_without_the_plugin():
    env = GymEnv("InvertedPendulum-v5")
    env.rollout(2), env.get_simulation_state()
    data = pickle.dumps(env)
    assert b"torchrl_devicefix" not in data
    with stock_torchrl():
        assert len(pickle.loads(data).rollout(2)) == 2


def test_workers_that_start_from_one_unseeded_env_play_different_episodes():
    env = GymEnv("InvertedPendulum-v5")
    env.reset()
    set_spawning_popen(object())
    try:
        data = pickle.dumps(env)
    finally:
        set_spawning_popen(None)
    first, second = (pickle.loads(data).reset()["observation"] for _ in range(2))
    assert not first.equal(second)
