"""What the workers run. Nothing here imports the plugin, so only the cluster fixes can bring it to them."""

import os

import torch
from tensordict.nn import TensorDictModuleBase
from torchrl.data import OneHot
from torchrl.envs import CatFrames, CatTensors, Compose, DMControlEnv, DoubleToFloat, Transform, TransformedEnv
from torchrl.modules import EGreedyModule


def make_env():
    stack = Compose(CatTensors(out_key="observation"), DoubleToFloat(), CatFrames(3, dim=-1, in_keys=["observation"]))
    return TransformedEnv(DMControlEnv("cartpole", "swingup"), stack)


class Dumping(Transform):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder

    def dump(self, step=None):
        (self.folder / f"video{step}").touch()


def make_dumping_env(folder):
    env = make_env().append_transform(Dumping(folder))
    env.base_env._env.render = lambda: None  # Ray's evaluation renders each step
    return env


def anneals():
    """True only with exploration.annealing."""
    greedy = EGreedyModule(OneHot(2), annealing_num_steps=50_000_000)
    greedy.step(100)
    return greedy.eps.item() < 1


def specs_follow():
    """True only with modules.specs."""
    return EGreedyModule(OneHot(2, dtype=torch.float32)).double().spec["action"].dtype == torch.float64


class Witness(TensorDictModuleBase):
    """Acts with its one weight, and writes into each frame what holds in the process that runs it."""

    in_keys, out_keys = ["observation"], ["action", "anneals", "specs_follow", "pid"]

    def __init__(self, _env=None):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.tensor([0.25]))

    def forward(self, data):
        facts = {"anneals": anneals(), "specs_follow": specs_follow(), "pid": os.getpid()}
        return data.update({"action": self.weight.clone(), **{key: torch.tensor([facts[key]]) for key in facts}})


def require_annealing():
    assert anneals(), "this worker runs stock torchrl"
