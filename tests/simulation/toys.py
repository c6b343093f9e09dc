"""Envs that are put together from three functions, and the outcome of loading one."""

import warnings

import gymnasium
import numpy as np
from torchrl.envs import GymWrapper

from tests.envs.dm_control.helpers import play
from tests.envs.gym.helpers import stored
from torchrl_devicefix import ResumeWarning

EPISODE = 5


def nothing(env):
    return 0.0


class Toy(gymnasium.Env):
    """``build`` is its constructor, ``begin`` starts an episode, and ``look`` gives each observation."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (1,), np.float64)
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, build=nothing, begin=nothing, look=nothing):
        self.begin, self.look = begin, look
        build(self)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        self.begin(self)
        return np.float64([self.look(self)]), {}

    def step(self, action):
        self.t += 1
        return np.float64([self.look(self)]), 0.0, self.t == EPISODE, False, {}

    def pick(self, count):
        return int(self.np_random.integers(count))


def toy(*functions, seed=None):
    env = GymWrapper(Toy(*functions))
    if seed is not None:
        env.set_seed(seed)
    return env


def setting(**makers):
    """Each maker is called with the env."""

    def set_all(env):
        for name, make in makers.items():
            setattr(env, name, make(env))

    return set_all


def seen(env, steps):
    return [step["observation"].flatten().tolist() for step in play(env, steps)]


def outcome(make, before=7, of_target=0, after=8):
    """ "exact", or the reason that the save and the load have both given for a new episode."""
    source, target = make(), make()
    source.set_seed(0)
    play(source, before, source.reset())
    play(target, of_target, target.reset())
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        state = stored(source.get_simulation_state())
        expected = seen(source, after)
        target.set_simulation_state(state)
    said = [str(warning.message) for warning in said if warning.category is ResumeWarning]
    if state["needs_reset"]:
        assert len(said) == 2 and all(state["reason"] in message for message in said)
        return state["reason"]
    assert not said
    assert seen(target, after) == expected
    return "exact"
