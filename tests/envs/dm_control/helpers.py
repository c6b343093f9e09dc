"""Small environments, and an exact comparison."""

import dm_env
import numpy as np
import torch
from dm_control import composer
from dm_control.composer.observation import observable
from dm_env import specs
from tensordict import TensorDictBase
from torchrl.envs import DMControlEnv

SMALL = {"height": 12, "width": 16}


def cartpole(steps=5, **kwargs):
    """An env whose episodes last ``steps`` frames."""
    return DMControlEnv("cartpole", "swingup", **{"_seed": 0, "time_limit": 0.01 * steps - 0.001, **kwargs})


def assert_same(actual, expected):
    """Equal bit for bit, in the order of keys too."""
    if isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, TensorDictBase):
        assert type(actual) is type(expected)
        assert (actual.shape, actual.device, actual.names) == (expected.shape, expected.device, expected.names)
        assert list(actual.keys()) == list(expected.keys())
        assert_same(list(actual.values()), list(expected.values()))
    else:
        assert (actual.dtype, actual.shape, actual.device) == (expected.dtype, expected.shape, expected.device)
        assert actual.detach().cpu().numpy().tobytes() == expected.detach().cpu().numpy().tobytes()


def play(env, steps, tensordict=None):
    """Step with seeded random actions, across episode ends. Without a tensordict, go on from where the env is."""
    torch.manual_seed(1)
    tensordict = env.full_done_spec.zero() if tensordict is None else tensordict
    outputs = []
    for _ in range(steps):
        stepped, tensordict = env.step_and_maybe_reset(env.rand_action(tensordict))
        outputs.append(stepped["next"])
    return outputs


class Walk(dm_env.Environment):
    """A random walk with no MuJoCo in it. It hands out the same array at every step, and terminates."""

    def __init__(self, seed=None):
        self.rng = np.random.default_rng(seed)
        self.position, self.steps = np.zeros(2), 0

    def observation_spec(self):
        return {"position": specs.Array((2,), np.float64)}

    def action_spec(self):
        return specs.DiscreteArray(3)

    def observe(self):
        return {"position": self.position}

    def reward(self):
        return 1.0

    def reset(self):
        self.position[:], self.steps = self.rng.normal(size=2), 0
        return dm_env.restart(self.observe())

    def step(self, action):
        action_specs = self.action_spec()
        for spec, part in zip(_flat(action_specs), _flat(action), strict=True):
            self.position += spec.validate(part).sum() + self.rng.normal(size=2)
        self.steps += 1
        return (dm_env.termination if self.steps == 4 else dm_env.transition)(self.reward(), self.observe())


def _flat(nest):
    return list(nest.values()) if isinstance(nest, dict) else nest if isinstance(nest, list) else [nest]


class Slider(composer.Task):
    """Builds another model in each episode, counts its steps, and has a delayed, noisy observation."""

    def __init__(self):
        self._arena = composer.Arena()
        self._body = self._arena.mjcf_model.worldbody.add("body", name="cart", pos=[0, 0, 1])
        self._joint = self._body.add("joint", name="slide", type="slide", axis=[1, 0, 0])
        self._body.add("geom", size=[0.1])
        self._arena.mjcf_model.actuator.add("motor", joint=self._joint, ctrllimited=True, ctrlrange=[-1, 1])
        self._loads, self._steps = [], 0
        self._position = observable.MJCFFeature(
            "qpos", self._joint, buffer_size=2, delay=3, corruptor=lambda x, random_state: x + random_state.rand()
        )
        self._position.enabled = True
        self.set_timesteps(control_timestep=0.01, physics_timestep=0.005)

    root_entity = property(lambda self: self._arena)
    task_observables = property(lambda self: {"position": self._position})

    def initialize_episode_mjcf(self, random_state):
        for load in self._loads:
            load.remove()
        sizes = random_state.uniform(0.05, 0.2, random_state.randint(1, 6))
        self._loads = [self._body.add("geom", size=[size]) for size in sizes]

    def initialize_episode(self, physics, random_state):
        self._steps = 0
        physics.bind(self._joint).qpos = random_state.rand()

    def after_step(self, physics, random_state):
        self._steps += 1

    def get_reward(self, physics):
        return float(self._steps)


def slider(seed=None, **kwargs):
    return composer.Environment(Slider(), time_limit=0.059, random_state=seed, **kwargs)
