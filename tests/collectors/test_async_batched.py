import pytest
import torch
from torchrl.collectors import AsyncBatchedCollector

from tests.collectors.builders import assert_same, counted, linear_policy
from tests.stock import stock_torchrl
from torchrl_devicefix.testing import late_copies


def run(policy_home="cpu", env_home=None, **options):
    torch.manual_seed(0)
    policy = linear_policy().to(policy_home)
    collector = AsyncBatchedCollector(
        [lambda: counted(env_home)], policy=policy, frames_per_batch=6, total_frames=6, **options
    )
    try:
        return list(collector)
    finally:
        collector.shutdown(raise_on_error=False)


@pytest.mark.fixes("collectors.async_batched", raises=RuntimeError, match="worker")
@pytest.mark.parametrize("argument", ["policy_home", "env_home", "device"])
def test_the_policy_and_the_envs_may_be_apart(sim, argument):
    with stock_torchrl():
        expected = run()
    with late_copies():
        assert_same(run(**{argument: sim}), expected)
