"""A small deterministic env, and helpers for comparing state."""

import torch
from tensordict import TensorDict
from torch.utils._pytree import keystr, tree_flatten_with_path
from torchrl.data import Bounded, Composite, Unbounded
from torchrl.envs import Compose, EnvBase, TransformedEnv


class Ticker(EnvBase):
    """No two observations are alike: each is computed from the number of resets and steps so far."""

    def __init__(self, batch=(), frame=(3,), dtype=torch.float32, device="cpu", key="observation", start=0, horizon=0):
        super().__init__(batch_size=batch, device=device)
        self.key, self.ticks, self.horizon, self.age = key, start, horizon, 0
        self.observation_spec = Composite({key: Unbounded((*batch, *frame), dtype=dtype)}, shape=batch)
        self.action_spec = Bounded(-2, 2, (*batch, 2))
        self.reward_spec = Unbounded((*batch, 1))

    def _observe(self):
        self.ticks += 1
        spec = self.observation_spec[self.key]
        values = (torch.arange(spec.shape.numel()).view(spec.shape) * 3 + self.ticks * 7) % 251
        return TensorDict({self.key: values.to(spec.dtype)}, self.batch_size, device=self.device)

    def _reset(self, tensordict, **kwargs):
        self.age = 0
        return self._observe()

    def _step(self, tensordict):
        self.age += 1
        assert self.device is None or tensordict["action"].device == self.device
        done = torch.full((*self.batch_size, 1), self.age == self.horizon)
        return self._observe().update({"reward": torch.full(done.shape, self.ticks % 5.0), "done": done})

    def _set_seed(self, seed):
        pass


def ticker(*transforms, **kwargs):
    return TransformedEnv(Ticker(**kwargs), transforms[0] if len(transforms) == 1 else Compose(*transforms))


def used(env, steps=4):
    env.rollout(steps)
    return env


def tensors(state):
    return {keystr(path): leaf for path, leaf in tree_flatten_with_path(state)[0] if isinstance(leaf, torch.Tensor)}


def snapshot(owner):
    return {path: tensor.to("cpu", copy=True) for path, tensor in tensors(owner.state_dict()).items()}


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0, check_device=False, equal_nan=True)
