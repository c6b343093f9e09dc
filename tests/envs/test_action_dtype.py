import pytest
import torch
from tensordict.nn import TensorDictModule
from torchrl.collectors import Collector
from torchrl.envs import DMControlEnv, GymEnv, PendulumEnv, SerialEnv, StepCounter

from tests.stock import stock_torchrl

pytestmark = pytest.mark.filterwarnings("ignore")
ENVS = {
    "gym": lambda: GymEnv("Pendulum-v1"),
    "transformed batch": lambda: SerialEnv(2, lambda: GymEnv("Pendulum-v1")).append_transform(StepCounter()),
    "dm_control": lambda: DMControlEnv("pendulum", "swingup"),
}


class Policy(torch.nn.Linear):
    def __init__(self, enters_autocast=False):
        super().__init__(1, 1)
        self.enters_autocast = enters_autocast

    def forward(self, done):
        with torch.autocast("cpu", torch.bfloat16, enabled=self.enters_autocast or torch.is_autocast_enabled("cpu")):
            return super().forward(done.float())


def policy(**options):
    return TensorDictModule(Policy(**options), ["done"], ["action"])


@pytest.mark.fixes("envs.autocast", raises=TypeError, match="BFloat16")
@pytest.mark.parametrize("name", ENVS)
def test_collecting_under_autocast(name):
    env = ENVS[name]()
    collector = Collector(env, actor := policy(), frames_per_batch=4)
    with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
        batches = [collector.next(), env.rollout(2, actor), Collector(env, actor, frames_per_batch=4).next()]
        expected = actor.module(torch.zeros(1))
    for batch in batches:
        assert (batch["action"] == expected).all() and batch["next", "reward"].isfinite().all()


@pytest.mark.fixes("envs.autocast", raises=TypeError, match="BFloat16")
def test_a_policy_that_enters_autocast_by_itself():
    assert Collector(ENVS["gym"](), policy(enters_autocast=True), frames_per_batch=2).next().numel() == 2


@pytest.mark.fixes("envs.autocast")
def test_an_env_in_torch_gets_the_dtype_of_its_spec():
    with torch.autocast("cpu", torch.bfloat16):
        assert PendulumEnv().rollout(2, policy())["action"].dtype == torch.float32


def test_an_action_in_another_dtype_is_otherwise_left_alone():
    def rewards():
        torch.manual_seed(0)
        return PendulumEnv(seed=0).rollout(2, policy(enters_autocast=True))["next", "reward"]

    ours = rewards()
    with stock_torchrl():
        assert torch.equal(ours, rewards())
