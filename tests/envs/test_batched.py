import functools

import pytest
import torch
from torchrl.envs import SerialEnv

from tests.collectors.builders import assert_same, counted, linear_policy, parallel
from tests.stock import stock_torchrl
from torchrl_devicefix.envs import batched
from torchrl_devicefix.testing import late_copies

CPU = torch.device("cpu")


def rollout(env):
    env.set_seed(0)
    torch.manual_seed(0)
    policy = linear_policy().to(env.device or CPU)
    try:
        return [env.rollout(8, policy, break_when_any_done=False).detach()]
    finally:
        env.close()


@functools.cache
def on_the_cpu():
    with stock_torchrl():
        return rollout(SerialEnv(2, counted))


@pytest.mark.fixes("envs.batched", raises=(AssertionError, RuntimeError), match="device")
@pytest.mark.parametrize("use_buffers", [True, False])
def test_serial_workers_without_a_device_get_host_data(sim, use_buffers):
    assert_same(rollout(SerialEnv(2, counted, device=sim, use_buffers=use_buffers)), on_the_cpu())


@pytest.mark.parametrize("use_buffers", [True, False])
def test_parallel_workers_without_a_device_get_host_data(sim, use_buffers):
    with late_copies():
        got = rollout(parallel(counted, device=sim, use_buffers=use_buffers, non_blocking=True))
    assert_same(got, on_the_cpu())


@pytest.mark.fixes("envs.batched", raises=(AssertionError, RuntimeError))
@pytest.mark.parametrize("use_buffers", [True, False])
@pytest.mark.parametrize("workers_on_host", [True, False])
def test_no_copy_is_read_in_flight(sim, workers_on_host, use_buffers):
    workers, main = (CPU, sim) if workers_on_host else (sim, CPU)
    expected = on_the_cpu()
    with late_copies():
        env = SerialEnv(2, lambda: counted(workers), device=main, use_buffers=use_buffers, non_blocking=True)
        assert_same(rollout(env), expected)


def test_the_drop_in_carries_its_fixes_with_the_swap_off(sim):
    expected = on_the_cpu()
    with stock_torchrl(), late_copies():
        assert_same(rollout(batched.SerialEnv(2, counted).to(sim)), expected)
