import pytest
import torch

from tests.collectors.builders import assert_same, counted, linear_policy
from tests.stock import stock_torchrl
from torchrl_devicefix.testing import late_copies


def rollout(env_device, policy_device, **options):
    torch.manual_seed(0)
    policy = linear_policy().to(policy_device)
    with torch.no_grad():
        return [counted(env_device).rollout(8, policy, auto_cast_to_device=True, **options)]


@pytest.mark.fixes("envs.rollout", raises=(AssertionError, RuntimeError))
@pytest.mark.parametrize("break_when_any_done", [True, False])
@pytest.mark.parametrize("env_home", [None, "cpu", "accelerator"])
def test_the_policy_and_the_env_may_be_apart(sim, env_home, break_when_any_done):
    with stock_torchrl():
        expected = rollout(None, "cpu", break_when_any_done=break_when_any_done)
    places = (sim, "cpu") if env_home == "accelerator" else (env_home, sim)
    with late_copies():
        assert_same(rollout(*places, break_when_any_done=break_when_any_done), expected)
