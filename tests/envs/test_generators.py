import pytest
import torch
from torchrl.envs import FinancialRegimeEnv, PendulumEnv

from tests.collectors.builders import assert_same
from tests.stock import stock_torchrl


def rollout(env):
    torch.manual_seed(0)
    return [env.rollout(2)]


@pytest.mark.fixes("envs.generator", raises=RuntimeError, match="generator")
@pytest.mark.parametrize("kind", [PendulumEnv, FinancialRegimeEnv])
def test_a_moved_env_is_like_one_built_there(accelerator, kind):
    assert_same(rollout(kind(seed=3).to(accelerator)), rollout(kind(seed=3, device=accelerator)))


def test_moves_replay_no_episode(accelerator):
    env = PendulumEnv(seed=3)
    starts = {env.to(device).reset()["th"].item() for device in ("cpu", accelerator, "cpu", accelerator)}
    assert len(starts) == 4


def test_the_stream_on_the_cpu_is_stocks():
    def second_rollout():
        rollout(env := PendulumEnv(seed=3))
        return rollout(env.to("cpu"))

    with stock_torchrl():
        expected = second_rollout()
    assert_same(second_rollout(), expected)
