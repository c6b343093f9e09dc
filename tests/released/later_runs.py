"""The runs that release 0.2.0 was the first to store. A stored state is tied to its run, so change none."""

import functools
import random

import gymnasium
import numpy as np
import torch
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from torchrl.checkpoint import Checkpoint
from torchrl.collectors import Evaluator
from torchrl.envs import DMControlEnv, GymEnv, GymWrapper

from tests.data import builders as buffers
from tests.envs.gym.helpers import Drift, seeded
from tests.evaluation.test_backends import acting, pendulum


class DrawnGoal(Drift):
    """Its constructor draws without a seed, and a step changes one element of a table."""

    def __init__(self):
        super().__init__()
        self.goal, self.visits = np.random.default_rng().uniform(-9, 9, 2), {"by step": np.zeros(4)}

    def step(self, action):
        position, *rest = super().step(action)
        self.visits["by step"][self.steps] += 1
        return position - self.goal + self.visits["by step"].sum(), *rest


class FromGlobalStreams(Drift):
    def noise(self):
        return np.random.normal(size=2) + random.random()


class RandomMass(gymnasium.Wrapper):
    def reset(self, **kwargs):
        found = super().reset(**kwargs)
        self.unwrapped.model.body_mass[1] = self.np_random.uniform(1, 9)
        return found


def wrapped(steps=7):
    env = wrappers.NormalizeObservation(gymnasium.make("Pendulum-v1", max_episode_steps=steps))
    return wrappers.RecordEpisodeStatistics(wrappers.NormalizeReward(wrappers.FrameStackObservation(env, 2)))


def vector(kind):
    makers = [functools.partial(gymnasium.make, "Pendulum-v1", max_episode_steps=steps) for steps in (3, 4)]
    return GymWrapper(kind(makers, autoreset_mode=AutoresetMode.SAME_STEP))


def atari():
    import ale_py  # noqa: F401 - it registers the games

    return GymWrapper(gymnasium.make("ALE/Breakout-v5", obs_type="ram", repeat_action_probability=0.8))


ENVS = {
    "mujoco": lambda: GymEnv("Hopper-v5", max_episode_steps=7),
    "random_mass": lambda: GymWrapper(RandomMass(gymnasium.make("InvertedPendulum-v5", max_episode_steps=7))),
    "atari": atari,
    "wrappers": lambda: GymWrapper(wrapped()),
    "sync_vector": lambda: vector(SyncVectorEnv),
    "async_vector": lambda: vector(functools.partial(AsyncVectorEnv, context="fork")),
    "drawn_goal": lambda: GymWrapper(DrawnGoal()),
    "global_streams": lambda: GymWrapper(FromGlobalStreams()),
    "num_envs": lambda: DMControlEnv("reacher", "easy", time_limit=0.19, num_envs=3),
    "gym_num_envs": lambda: GymEnv("Ant-v5", num_envs=2, max_episode_steps=7, healthy_z_range=(0.6, 1.0)),
}
PICKLED_ENVS = {
    "mujoco": lambda: seeded(GymEnv("InvertedPendulum-v5", max_episode_steps=7), 0),
    "wrappers": lambda: seeded(GymWrapper(wrapped()), 0),
}
EVALUATORS = {
    "thread": lambda: Evaluator(pendulum(), acting(0.0), num_trajectories=1, max_steps=4),
    "process": lambda: Evaluator(
        pendulum,
        policy_factory=lambda _=None: acting(0.0),
        backend="process",
        frames_per_batch=6,
        num_trajectories=1,
        max_steps=4,
    ),
}


def returns(evaluator):
    return torch.tensor([evaluator.evaluate()["eval/reward"] for _ in range(2)])


def buffer_file(name):
    return name.replace(",", "").replace(" ", "_")


def save_buffer(name, folder):
    """Both ways. An archive holds what ``dumps`` writes."""
    buffer = buffers.filled(name)
    torch.save(buffer.state_dict(), folder / f"{buffer_file(name)}.pt")
    Checkpoint(buffer=buffer, format="archive").save(folder / f"{buffer_file(name)}.zip")
    return buffer


def samples(name, buffer):
    return repr(buffers.advance(buffer, buffers.KINDS[name].batches, 3 * buffers.BATCH, 2))
