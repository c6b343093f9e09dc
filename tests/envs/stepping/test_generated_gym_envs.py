"""Generated Gymnasium envs, spaces, wrappers and transforms give stock's data, and are called as on stock."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces, wrappers
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st
from torchrl import envs

from tests.envs.stepping.programs import LOOPS, Logged, assert_as_stock


def box(*shape, dtype=np.float32):
    return spaces.Box(0, 9, shape, dtype)


OBSERVATIONS = {
    "vector": lambda: box(3),
    "double": lambda: box(3, dtype=np.float64),
    "scalar": box,
    "image": lambda: box(2, 2, 3, dtype=np.uint8),
    "half": lambda: box(2, dtype=np.float16),
    "discrete": lambda: spaces.Discrete(4),
    "binary": lambda: spaces.MultiBinary(3),
    "dict": lambda: spaces.Dict(goal=box(2), state=box(1, dtype=np.float64)),
    "nested": lambda: spaces.Dict(arm=spaces.Dict(angle=box(2)), mode=spaces.Discrete(2)),
}
ACTIONS = {
    "vector": lambda: box(2),
    "double": lambda: box(2, dtype=np.float64),
    "discrete": lambda: spaces.Discrete(3),
    "several": lambda: spaces.MultiDiscrete([2, 3]),
    "binary": lambda: spaces.MultiBinary(2),
    "dict": lambda: spaces.Dict(force=box(1), gear=spaces.Discrete(2)),
}
REWARDS = {
    "float": float,
    "int": round,
    "zero": lambda _: 0,
    "negative zero": lambda _: -0.0,
    "float32": np.float32,
    "float64": np.float64,
    "array": lambda value: np.array([value]),
    "huge": lambda value: value * 1e300,
    "nan": lambda _: float("nan"),
}
FLAGS = {"bool": bool, "numpy": np.bool_, "array": lambda flag: np.array([flag])}
HABITS = ("reuses its array", "reverses", "widens", "gives a list", "edits the action")


class Generated(gymnasium.Env):
    def __init__(self, log, observations, actions, reward, flag, habit):
        self.observation_space, self.action_space = OBSERVATIONS[observations](), ACTIONS[actions]()
        self.observation_space.seed(0)
        self.log, self.reward, self.flag, self.habit = log.append, REWARDS[reward], FLAGS[flag], habit
        self.kept, self.steps, self.episodes = None, 0, 0

    def observe(self):
        seen = self.observation_space.sample()
        if not isinstance(seen, np.ndarray) or not seen.ndim:
            return seen
        if self.habit == "reuses its array":
            self.kept = seen if self.kept is None else np.add(seen, 0, out=self.kept)
            return self.kept
        changes = {"reverses": lambda: seen[::-1], "widens": lambda: seen.astype(float), "gives a list": seen.tolist}
        return changes[self.habit]() if self.habit in changes else seen

    def reset(self, seed=None, options=None):
        self.log("reset")
        self.steps, self.episodes = 0, self.episodes + 1
        return self.observe(), {"steps": np.array(0.0, np.float32)}

    def step(self, action):
        self.log((type(action), repr(action)))
        if self.habit == "edits the action" and isinstance(action, np.ndarray):
            action[...] = 0
        self.steps += 1
        ends = [self.flag(self.steps >= 3 and self.episodes % 2 == kind) for kind in (0, 1)]
        return self.observe(), self.reward(self.steps / 3), *ends, {"steps": np.array(self.steps, np.float32)}


WRAPPERS = {
    "time limit": lambda env: wrappers.TimeLimit(env, 2),
    "flatten": wrappers.FlattenObservation,
    "normalised reward": wrappers.NormalizeReward,
    "stack": lambda env: wrappers.FrameStackObservation(env, 2),
    "statistics": wrappers.RecordEpisodeStatistics,
}
TRANSFORMS = {
    "logged": Logged,
    "sets outputs in advance": lambda log: Logged(log, lambda td: td.set(("next", "early"), torch.ones(td.shape))),
    "float": lambda _: envs.DoubleToFloat(),
    "sum": lambda _: envs.RewardSum(),
    "count": lambda _: envs.StepCounter(),
    "limit": lambda _: envs.StepCounter(2),
    "limit that ends nothing": lambda _: envs.StepCounter(2, step_count_key="age", update_done=False),
    "tracker": lambda _: envs.InitTracker(),
    "normalised": lambda _: envs.VecNorm(decay=0.9),
    "skip": lambda _: envs.FrameSkipTransform(2),
}


def one_of(names):
    return st.sampled_from(list(names))


def some_of(names, most):
    return st.lists(one_of(names), max_size=most, unique=True)


def under(env, transforms, log):
    for name in transforms:
        env = env.append_transform(TRANSFORMS[name](log))
    return env


PLAIN = {"kind": ("double", "vector", "float", "bool", None), "wrapped": [], "options": {}, "reads_info": False}
USUAL = ["normalised", "tracker", "limit", "float", "sum", "logged"]


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=80, report_multiple_bugs=False, derandomize=True, deadline=None)
@example(**PLAIN, transforms=USUAL, holder="none", loop="step_and_maybe_reset")
@example(**PLAIN, transforms=USUAL, holder="serial outside", loop="collector")
@example(**PLAIN, transforms=USUAL, holder="serial inside", loop="nonstop")
@example(**PLAIN, transforms=["logged", "sets outputs in advance"], holder="none", loop="step")
@given(
    kind=st.tuples(*map(one_of, (OBSERVATIONS, ACTIONS, REWARDS, FLAGS)), st.none() | one_of(HABITS)),
    wrapped=some_of(WRAPPERS, 1),
    options=st.fixed_dictionaries(
        {}, optional={"frame_skip": st.just(2), "device": st.just("cpu"), "categorical_action_encoding": st.just(True)}
    ),
    reads_info=st.booleans(),
    transforms=some_of(TRANSFORMS, 3),
    holder=one_of(["none", "none", "serial inside", "serial outside"]),
    loop=one_of(LOOPS),
)
def test_any_program_that_runs_on_stock(kind, wrapped, options, reads_info, transforms, holder, loop):
    def program(log):
        def make():
            simulator = Generated(log, *kind)
            for name in wrapped:
                simulator = WRAPPERS[name](simulator)
            env = envs.GymWrapper(simulator, **options)
            if reads_info:
                env.set_info_dict_reader(envs.default_info_dict_reader(["steps"]))
                env.set_info_dict_reader(lambda info, data: log.append((list(info), list(data.keys()))))
            return under(env, transforms if holder == "serial outside" else [], log)

        env = make() if holder == "none" else envs.SerialEnv(2, [make, make])
        return LOOPS[loop](under(env, [] if holder == "serial outside" else transforms, log))

    assume(assert_as_stock(program, may_fail=kind is not PLAIN["kind"]))
