"""Small Gymnasium envs, and ways to compare what two envs do next."""

import io
import itertools

import gymnasium
import numpy as np
import torch
from torchrl.collectors import Collector
from torchrl.envs import GymWrapper

from tests.envs.dm_control.helpers import assert_same, play


def stored(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def seeded(env, seed):
    env.set_seed(seed)
    return env


def assert_resumes(source, target, before=4, after=8):
    play(source, before, source.reset())
    state = stored(source.get_simulation_state())
    expected = play(source, after)
    assert not state["needs_reset"], state["reason"]
    target.set_simulation_state(state)
    assert_same(play(target, after), expected)


class Explorer(torch.nn.Module):
    """A random policy with a state dict, without which stock torchrl loads no collector."""

    def __init__(self, spec):
        super().__init__()
        self.spec = spec

    def forward(self, data):
        return data.update(self.spec.rand())


def collector(env, seed=0, frames=10, **options):
    made = Collector(env, Explorer(env.full_action_spec), frames_per_batch=frames, trust_policy=True, **options)
    if seed is not None:
        made.set_seed(seed)
    return made


def assert_collector_resumes(make, batches=1, frames=10):
    unbroken, resumed = collector(make(), frames=frames), collector(make(), frames=frames)
    try:
        for _ in range(batches):
            unbroken.next()
        state = stored(unbroken.state_dict())
        expected = [unbroken.next().clone() for _ in range(2)]
        resumed.load_state_dict(state)
        assert_same([resumed.next().clone() for _ in range(2)], expected)
    finally:
        unbroken.shutdown()
        resumed.shutdown()


class Drift(gymnasium.Env):
    """A noisy point, whose episodes last three steps."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = gymnasium.spaces.Box(-1, 1, (2,), np.float32)

    def __init__(self):
        self.wind, self.position, self.steps = 0.0, np.zeros(2), 0

    def noise(self):
        return self.np_random.normal(size=2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.steps = self.noise(), 0
        return self.position.copy(), {}

    def step(self, action):
        self.position += action + self.wind + self.noise()
        self.steps += 1
        return self.position.copy(), 1.0, self.steps == 3, False, {}


class Sealed(Drift):
    """Keeps a part of its state where Python cannot see it."""

    def __init__(self):
        super().__init__()
        self.engine = (number for number in itertools.count())


def normalised(cls=Drift):
    return GymWrapper(gymnasium.wrappers.NormalizeObservation(cls()))
