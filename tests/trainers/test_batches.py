import pytest
import torch

from tests.stock import stock_torchrl
from tests.trainers.builders import algorithm_trainer, assert_same_weights, plain_trainer, replay_buffer, trained
from torchrl_devicefix.testing import late_copies

pytestmark = pytest.mark.filterwarnings("ignore")
ALGORITHMS = ["DQN", "DDPG", "TD3", "SAC", "CQL", "IQL", "PPO", "A2C", "Reinforce", "OfflineToOnline"]


@pytest.mark.parametrize("name", ALGORITHMS)
def test_a_host_buffer_trains_networks_on_an_accelerator(sim, name):
    expected = trained(algorithm_trainer(name, frames=8))
    with late_copies():
        got = trained(algorithm_trainer(name, frames=8, device=sim))
    torch.testing.assert_close(got, expected)


@pytest.mark.parametrize("name", ["DQN", "SAC", "PPO"])
def test_training_on_the_cpu_is_stocks(name):
    with stock_torchrl():
        expected = trained(algorithm_trainer(name, frames=8))
    assert_same_weights(trained(algorithm_trainer(name, frames=8)), expected)


@pytest.mark.fixes("trainers.batches", raises=RuntimeError, match="same device")
def test_a_buffer_on_an_accelerator_trains_networks_on_the_host(sim):
    expected = trained(plain_trainer(frames=8))
    assert_same_weights(trained(plain_trainer(frames=8, buffer=replay_buffer(sim))), expected)
