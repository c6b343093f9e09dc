"""A tiny env and trainer for the recorder's tests."""

import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torchrl.collectors import Collector
from torchrl.data import Bounded, Composite, Unbounded
from torchrl.envs import EnvBase, ExplorationType, TransformedEnv
from torchrl.trainers import LogValidationReward, Trainer


class Walk(EnvBase):
    """Episodes of four steps from a seeded start. The reward is the position, which the action moves."""

    def __init__(self, device=None):
        super().__init__(device=device)
        self.observation_spec = Composite(observation=Unbounded((1,), device=device), device=device)
        self.action_spec = Bounded(-1, 1, (1,), device=device)
        self.reward_spec = Unbounded((1,), device=device)
        self.closings, self.is_closed = 0, False
        self._set_seed(0)

    def _set_seed(self, seed):
        self.seed, self.episodes = seed, 0

    def _reset(self, tensordict):
        self.steps, self.episodes = 0, self.episodes + 1
        self.position = torch.tensor([float(self.seed % 100 + self.episodes)], device=self.device)
        return TensorDict(observation=self.position, device=self.device)

    def _step(self, tensordict):
        self.steps, self.position = self.steps + 1, self.position + tensordict["action"]
        done = torch.tensor([self.steps == 4], device=self.device)
        return TensorDict(observation=self.position, reward=self.position.clone(), done=done, device=self.device)

    def close(self, *, raise_if_closed=True):
        self.closings += 1
        super().close()


def transformed(*transforms, device=None):
    env = TransformedEnv(Walk(device))
    for transform in transforms:
        env.append_transform(transform)
    return env


def make_policy(*layers):
    return TensorDictModule(torch.nn.Sequential(torch.nn.Linear(1, 1), *layers), ["observation"], ["action"])


def recorder(environment, policy=None, cls=LogValidationReward, **kwargs):
    kwargs = {"record_interval": 1, "record_frames": 6, "exploration_type": ExplorationType.DETERMINISTIC, **kwargs}
    return cls(environment=environment, policy_exploration=policy, **kwargs)


def make_trainer(policy=None, batches=3, env=None, **kwargs):
    policy = policy or make_policy()
    return Trainer(
        collector=Collector(Walk() if env is None else env, policy, frames_per_batch=2),
        total_frames=2 * batches,
        frame_skip=1,
        optim_steps_per_batch=0,
        loss_module=policy,
        progress_bar=False,
        **kwargs,
    )
