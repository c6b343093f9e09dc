"""Small envs and policies for the tests of collectors, batched envs and trainers."""

import io

import torch
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torchrl.collectors import Collector
from torchrl.data import Bounded, Composite, Unbounded
from torchrl.envs import CatFrames, EnvBase, ParallelEnv, SerialEnv, StepCounter, TransformedEnv
from torchrl.modules import Actor, ProbabilisticActor, TanhNormal


class HiddenDrift(EnvBase):
    """A point pushed about on the host. Like a Gym env, it cannot save its simulation."""

    def __init__(self, device=None, size=2):
        super().__init__(device=device)
        self.observation_spec = Composite(observation=Unbounded(size, device=device), device=device)
        self.action_spec = Bounded(-1, 1, (1,), device=device)
        self.reward_spec = Unbounded(1, device=device)
        self.point, self.age, self.stream = torch.zeros(size), 0, torch.Generator().manual_seed(0)

    def _set_seed(self, seed):
        self.stream.manual_seed(seed)

    def _reset(self, tensordict):
        self.point, self.age = torch.rand(len(self.point), generator=self.stream), 0
        return TensorDict(observation=self.point.clone(), device=self.device)

    def _step(self, tensordict):
        action = tensordict["action"]
        assert action.device == (self.device or torch.device("cpu")), "the action is on another device"
        self.point, self.age = self.point + action.cpu(), self.age + 1
        done = (self.age >= 3) & (torch.rand(1, generator=self.stream) < 0.5)
        return TensorDict(observation=self.point.clone(), reward=-self.point[:1].abs(), done=done, device=self.device)


class Drift(HiddenDrift):
    def get_simulation_state(self):
        return {"point": self.point, "age": self.age, "stream": self.stream.get_state()}

    def set_simulation_state(self, state):
        self.point, self.age = state["point"], state["age"]
        self.stream.set_state(state["stream"])


def counted(device=None):
    return TransformedEnv(Drift(device), StepCounter(5))


def stacked(base=None):
    """Its observations are two frames of two numbers."""
    base = Drift() if base is None else base
    return TransformedEnv(base, CatFrames(N=2, dim=-1, in_keys=["observation"]))


def parallel(make, **kwargs):
    return ParallelEnv(2, make, mp_start_method="fork", **kwargs)


STACKED_ENVS = {
    "single": stacked,
    "serial": lambda: SerialEnv(2, stacked),
    "serial without buffers": lambda: SerialEnv(2, stacked, use_buffers=False),
    "stacked over serial": lambda: stacked(SerialEnv(2, counted)),
    "parallel": lambda: parallel(stacked),
    "stacked over parallel": lambda: stacked(parallel(counted)),
}


def linear_policy(inputs=2, **kwargs):
    return Actor(torch.nn.Linear(inputs, 1), **kwargs)


def gaussian_policy(inputs=2, **kwargs):
    network = torch.nn.Sequential(torch.nn.Linear(inputs, 2), NormalParamExtractor())
    module = TensorDictModule(network, ["observation"], ["loc", "scale"])
    return ProbabilisticActor(module, ["loc", "scale"], distribution_class=TanhNormal, return_log_prob=True, **kwargs)


def policy_with_a_fixed_scale():
    """Its distribution cannot do with a scale on another device."""
    module = TensorDictModule(torch.nn.Linear(2, 1), ["observation"], ["loc"])
    options = {"distribution_class": torch.distributions.Normal, "distribution_kwargs": {"scale": torch.ones(1)}}
    return ProbabilisticActor(module, ["loc"], spec=Unbounded(1), **options)


def collector_of(env, policy=None, seed=0, kind=Collector, **kwargs):
    if seed is not None:
        env.set_seed(seed)
    return kind(env, policy, **{"frames_per_batch": 8, "auto_register_policy_transforms": False, **kwargs})


def through_a_file(state):
    stream = io.BytesIO()
    torch.save(state, stream)
    stream.seek(0)
    return torch.load(stream, weights_only=True)


def assert_same(got, expected, ignore=()):
    """Bit for bit, wherever the tensors are."""
    assert len(got) == len(expected) > 0
    for ours, theirs in zip(got, expected, strict=True):
        ours, theirs = ours.exclude(*ignore), theirs.exclude(*ignore)
        assert set(ours.keys(True, True)) == set(theirs.keys(True, True))
        assert ours.names == theirs.names
        for key, value in theirs.items(True, True):
            assert ours[key].dtype == value.dtype and torch.equal(ours[key].cpu(), value.cpu()), f"{key} differs"
