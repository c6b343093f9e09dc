"""The real DQN module. `.ci/rllib` runs this with ray 2.59.0 and with the newest release."""

import subprocess
import sys

import pytest
import torch

import torchrl_devicefix
from tests.stock import stock_torchrl

pytest.importorskip("ray.rllib", reason="needs RLlib: see .ci/rllib", exc_type=ImportError)

import gymnasium
import ray
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.dqn.torch.default_dqn_torch_rl_module import DefaultDQNTorchRLModule

FIX = "rllib.dqn_exploration"
AFFECTED = tuple(map(int, ray.__version__.split(".")[:2])) < (2, 60)
HEADS = {
    "default": {},
    "non-dueling": {"dueling": False},
    "distributional": {"num_atoms": 5},
    "non-dueling distributional": {"dueling": False, "num_atoms": 5},
}
every_head = pytest.mark.parametrize("head", HEADS)


def make_module(head, epsilon):
    torch.manual_seed(0)
    return DefaultDQNTorchRLModule(
        observation_space=gymnasium.spaces.Box(-1, 1, (4,)),
        action_space=gymnasium.spaces.Discrete(3),
        model_config=DQNConfig().training(epsilon=epsilon, **HEADS[head]).model_config,
    )


def explore(head, device, epsilon=0.5, t=0):
    module = make_module(head, epsilon).to(device)
    batch = {"obs": torch.randn(64, 4).to(device)}
    return module.forward_exploration(batch, t=t)["actions"], module.forward_inference(batch)["actions"]


def explores_on_the_device(head, device):
    actions, greedy = explore(head, device)
    assert actions.device == device and 0 < (actions != greedy).sum() < 64


@pytest.mark.skipif(not AFFECTED, reason="this ray has the fix")
@pytest.mark.fixes(FIX, raises=RuntimeError, match="same device")
@every_head
def test_an_affected_release_explores_on_the_device(head, accelerator):
    explores_on_the_device(head, accelerator)


@pytest.mark.skipif(AFFECTED, reason="this ray needs the fix")
@every_head
def test_a_later_release_is_left_alone(head, accelerator):
    explores_on_the_device(head, accelerator)
    assert not hasattr(DefaultDQNTorchRLModule._forward_exploration, "__wrapped__")
    assert "torchrl_devicefix.rllib.dqn" not in sys.modules


@every_head
def test_seeded_actions_are_those_of_stock_on_the_cpu(head, sim):
    with stock_torchrl():
        expected, _ = explore(head, "cpu")
    assert torch.equal(explore(head, "cpu")[0], expected)
    assert torch.equal(explore(head, sim)[0].cpu(), expected)


def test_a_schedule_of_epsilon_is_followed_on_the_device(accelerator):
    schedule = [[0, 1.0], [100, 0.0]]
    assert not torch.equal(*explore("default", accelerator, schedule, t=0))
    assert torch.equal(*explore("default", accelerator, schedule, t=100))


def test_an_encoders_own_random_numbers_stay_where_it_draws_them(accelerator):
    module, drawn = make_module("default", 0.5).to(accelerator), []
    module.encoder.register_forward_pre_hook(lambda *_: drawn.append(torch.rand(1)))
    module.forward_exploration({"obs": torch.ones(2, 4, device=accelerator)}, t=0)
    assert [tensor.device.type for tensor in drawn] == ["cpu"]


def test_status_tells_which_case_it_is():
    (row,) = (row for row in torchrl_devicefix.status() if row.name == FIX)
    later = ("not needed", f"ray {ray.__version__} has this fix itself")
    assert (row.state, row.detail) == (("active", "") if AFFECTED else later)


@pytest.mark.skipif(not AFFECTED, reason="this ray has the fix")
def test_rllib_may_be_imported_first():
    script = f"""
from {DefaultDQNTorchRLModule.__module__} import DefaultDQNTorchRLModule as Module
stock = Module._forward_exploration
import sys, torchrl_devicefix
assert Module._forward_exploration.__wrapped__ is stock and "torchrl" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
