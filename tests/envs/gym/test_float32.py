import gymnasium
import pytest
import torch
from torchrl.collectors import Collector
from torchrl.envs import DoubleToFloat, GymEnv, GymWrapper, StepCounter, check_env_specs

from torchrl_devicefix.testing import no_float64

pytestmark = pytest.mark.filterwarnings("ignore")
NAME = "InvertedDoublePendulum-v5"


def in_a_dict(device):
    env = gymnasium.make(NAME)
    space = gymnasium.spaces.Dict(joints=env.observation_space)
    return GymWrapper(gymnasium.wrappers.TransformObservation(env, lambda seen: {"joints": seen}, space), device=device)


WAYS = {
    "built": lambda device: GymEnv(NAME, device=device),
    "moved": lambda device: GymEnv(NAME).to(device),
    "transformed": lambda device: GymEnv(NAME).append_transform(StepCounter()).to(device),
    "cast": lambda device: GymEnv(NAME, device=device).append_transform(DoubleToFloat(["observation"])),
    "collected": lambda device: Collector(GymEnv(NAME), frames_per_batch=2, env_device=device).env,
    "dict": in_a_dict,
}


def first_observation(env):
    env.set_seed(0)
    return env.reset()["joints" if "joints" in env.observation_spec else "observation"]


@pytest.mark.fixes("gym.float32", raises=(TypeError, RuntimeError), match="float64|Non supported device")
@pytest.mark.parametrize("way", WAYS)
def test_a_mujoco_env_turns_to_float32(way, sim):
    with no_float64():
        env = WAYS[way](sim)
        check_env_specs(env)
        observation = first_observation(env)
    assert observation.device == sim and observation.dtype == torch.float32
    assert torch.equal(observation.cpu(), first_observation(GymEnv(NAME)).float())


@pytest.mark.parametrize("way", ["built", "moved"])
def test_it_keeps_float64_where_there_is_one(way, sim):
    assert first_observation(WAYS[way](sim)).dtype == torch.float64
