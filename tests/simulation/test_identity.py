"""Objects whose identity matters: the constants of a module, and the layers that a wrapper swaps."""

import collections
import dataclasses
import functools

import gymnasium
import numpy as np
import pandas as pd
import pygame
import pytest
from torchrl.envs import GymEnv, GymWrapper

from tests.envs.dm_control.helpers import play
from tests.simulation.toys import Toy, nothing, outcome, setting, toy
from torchrl_devicefix import ResumeWarning


@dataclasses.dataclass(eq=False)
class Tile:
    visits: int = 0


FLOOR, EMPTY = Tile(), object()
KINDS = {"lava": Tile(), "water": Tile()}
COUNTER = Tile()
Direction = collections.namedtuple("Direction", "row column")
UP = Direction(-1, 0)


def double(number):
    return 2 * number


class Own(Toy):
    def state(self):
        raise NotImplementedError


def own(*functions):
    return GymWrapper(Own(*functions))


def choosing(choices):
    return setting(chosen=lambda env: [choices()[env.pick(2)] for _ in range(6)])


def move(env):
    env.ball.x += env.pick(9)
    env.speed *= 1.5
    return env.ball.right + env.speed.y


def with_cache(env):
    env.distance = functools.lru_cache(None)(lambda: env.goal)


def new_goal(env):
    env.goal = env.pick(99)
    env.distance.cache_clear()


def prices(_):
    return pd.DataFrame({"price": np.arange(6.0), "kind": [*"ababab"]}, index=pd.date_range("2020", periods=6))


EXACT = {
    "a constant": (nothing, choosing(lambda: (FLOOR, 0)), lambda env: env.chosen[env.t] is FLOOR),
    "one in a table": (nothing, choosing(lambda: [*KINDS.values()]), lambda env: env.chosen[env.t] is KINDS["lava"]),
    "a named tuple": (nothing, choosing(lambda: (UP, 0)), lambda env: env.chosen[env.t] is UP),
    "a sentinel": (nothing, choosing(lambda: (EMPTY, 0)), lambda env: env.chosen[env.t] is EMPTY),
    "functions": (nothing, choosing(lambda: (double, np.sin)), lambda env: env.chosen[env.t](env.t)),
    "types": (nothing, choosing(lambda: (np.int8, np.float32)), lambda env: env.chosen[env.t](env.t / 3)),
    "a dict's method": (nothing, setting(get=lambda env: {1: env.pick(99)}.get), lambda env: env.get(1)),
    "data over a method": (nothing, setting(state=lambda env: env.pick(99)), lambda env: env.state),
    "pygame's numbers": (
        setting(ball=lambda _: pygame.Rect(0, 0, 2, 2)),
        setting(speed=lambda env: pygame.Vector2(1, env.pick(9))),
        move,
    ),
    "a cache": (with_cache, new_goal, lambda env: env.distance()),
    "a table by date": (setting(table=prices), nothing, lambda env: env.table.iloc[env.t]["price"]),
    "groups": (
        setting(groups=lambda env: prices(env).groupby("kind")),
        nothing,
        lambda env: env.groups.get_group("a")["price"].sum(),
    ),
    "a period": (nothing, setting(month=lambda env: pd.Period("2020-01") + env.pick(9)), lambda env: env.month.month),
}


@pytest.mark.parametrize("name", EXACT)
def test_it_goes_on_exactly(name):
    assert [outcome(lambda: own(*EXACT[name]), of_target=steps) for steps in (0, 13)] == ["exact"] * 2


def test_a_module_object_that_has_changed_is_saved_and_the_modules_own_is_left_alone(monkeypatch):
    monkeypatch.setattr(COUNTER, "visits", 3)
    source, target = (own(nothing, setting(held=lambda _: COUNTER)) for _ in range(2))
    source.rollout(2)
    state = source.get_simulation_state()
    COUNTER.visits = 4
    target.set_simulation_state(state)
    assert (target.unwrapped.held.visits, COUNTER.visits) == (3, 4)


def test_an_object_of_the_episode_that_the_script_names_is_not_shared(monkeypatch):
    source, target = (own(nothing, setting(held=lambda _: Tile())) for _ in range(2))
    source.rollout(2)
    monkeypatch.setitem(globals(), "FLOOR", source.unwrapped.held)
    target.set_simulation_state(source.get_simulation_state())
    assert target.unwrapped.held is not source.unwrapped.held


class Worn(Tile):
    pass


def test_a_change_of_class_is_named_and_not_taken_back():
    env = toy(setting(tile=lambda _: Tile()))
    env.rollout(2)
    state = env.get_simulation_state()
    env.unwrapped.tile.__class__ = Worn
    with pytest.raises(ValueError, match=r"Toy\.tile has changed its class"):
        env.set_simulation_state(state)
    with pytest.warns(ResumeWarning, match=r"Toy\.tile has changed its class"):
        env.get_simulation_state()


class InTurn(gymnasium.Wrapper):
    def __init__(self):
        self.tasks = [gymnasium.make("Pendulum-v1", g=g, max_episode_steps=5) for g in (2.0, 5.0, 9.0)]
        self.episodes = 0
        super().__init__(self.tasks[0])

    def reset(self, **_):
        self.episodes += 1
        self.env = self.tasks[self.episodes % 3]
        return self.env.reset(seed=self.episodes)


class Anew(InTurn):
    def reset(self, **_):
        self.env = gymnasium.make("Pendulum-v1", g=self.np_random.uniform(1, 9), max_episode_steps=5)
        return self.env.reset(seed=0)


class Within(InTurn):
    def reset(self, **_):
        self.tasks[0].env = gymnasium.make("Pendulum-v1").env
        return self.env.reset(seed=0)


@pytest.mark.parametrize("before", [3, 7, 12])
def test_a_wrapper_that_takes_its_envs_in_turn(before):
    assert [outcome(lambda: GymWrapper(InTurn()), before, steps) for steps in (0, 8)] == ["exact"] * 2


@pytest.mark.parametrize(("wrapper", "reason"), [(Anew, "Anew.env holds"), (Within, "was put in after")])
def test_a_wrapper_that_builds_an_env_for_each_episode_is_named(wrapper, reason):
    assert reason in outcome(lambda: GymWrapper(wrapper()))


def test_a_wrapper_that_the_script_puts_within_torchrls_env():
    def make():
        (env := GymEnv("Pendulum-v1")).reset()
        env._env = gymnasium.wrappers.NormalizeObservation(env._env)
        return env

    assert outcome(make) == "exact"
    play(env := GymEnv("Pendulum-v1"), 2, env.reset())
    env._env = gymnasium.wrappers.NormalizeObservation(env._env)
    with pytest.warns(ResumeWarning, match="NormalizeObservation, was put in after"):
        env.get_simulation_state()
