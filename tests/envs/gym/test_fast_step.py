import cProfile
import pstats

import gymnasium
import pytest
import torch
from torchrl.data import Composite, Unbounded
from torchrl.envs import GymEnv, GymWrapper

from tests.envs.dm_control.helpers import assert_same, play
from tests.envs.gym.helpers import Drift, seeded
from tests.stock import stock_torchrl


@pytest.mark.fixes("gym.fast_step")
def test_flags_that_are_right_are_not_completed():
    step = (env := GymEnv("CartPole-v1")).reset()
    with cProfile.Profile() as profile:
        env.rand_step(step)
    assert "_complete_done" not in {name for _, _, name in pstats.Stats(profile).stats}


def test_the_specs_are_the_ones_that_were_last_put_in():
    env = GymEnv("Pendulum-v1")
    env.rollout(2)
    env.input_spec.unlock_(recurse=True)["full_action_spec", "action"] = action = Unbounded(1)
    assert env.action_spec is action
    env.reward_spec = Composite(reward=Unbounded(1), cost=Unbounded(1))
    assert set(env.reward_spec.keys()) == {"reward", "cost"}


@pytest.mark.parametrize(
    "make",
    [
        lambda: GymEnv("Taxi-v4"),
        lambda: GymEnv("Hopper-v5", frame_skip=2),
        lambda: GymWrapper(gymnasium.vector.SyncVectorEnv([Drift] * 2, autoreset_mode="SameStep")),
    ],
)
def test_results_are_stocks_also_after_a_spec_has_changed(make):
    def run():
        steps = play(env := seeded(make(), 0), 4, env.reset())
        base = getattr(env, "base_env", env)
        base.reward_spec = Unbounded((*base.batch_size, 1, 1), dtype=torch.float32)
        return steps + play(base, 1)

    with stock_torchrl():
        expected = run()
    assert_same(run(), expected)
