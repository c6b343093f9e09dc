"""Train PPO on 64 DMControl cheetahs in one env, and plot the returns.

Apart from its first import, `declare_pure` and the env's `num_envs`, `seed` and `dtype`, this is ordinary torchrl.
"""

import torchrl_devicefix  # noqa: I001

import argparse
import math
import os
from pathlib import Path

import torch
from matplotlib.figure import Figure
from tensordict import TensorDictBase
from tensordict.nn import AddStateIndependentNormalScale, InteractionType, TensorDictModule
from torch import nn
from torchrl import envs
from torchrl.collectors import Collector
from torchrl.modules import MLP, IndependentNormal, ProbabilisticActor, ValueOperator
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE

ENVS, STEPS_PER_BATCH, FRAME_SKIP = 64, 125, 4
EPOCHS, MINIBATCHES, LEARNING_RATE, REWARD_SCALE = 5, 8, 1e-3, 0.05


def make_env(domain: str, task: str, seed: int) -> envs.TransformedEnv:
    """An episode has 250 frames of 4 simulator steps each. A return is at most 1000."""
    base = envs.DMControlEnv(domain, task, num_envs=ENVS, frame_skip=FRAME_SKIP, seed=seed, dtype=torch.float32)
    transforms = envs.Compose(
        envs.CatTensors(list(base.observation_spec.keys()), "observation"),
        envs.RewardSum(),
    )
    return envs.TransformedEnv(base, transforms)


@torchrl_devicefix.declare_pure  # so that the calls of the policy and the loss are replayed
class Standardize(nn.Module):
    """Statistics that change between batches only, so that a batch is learned from as it was collected."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("std", torch.ones(size))

    def forward(self, observation: torch.Tensor) -> torch.Tensor:
        return (observation - self.mean) / self.std

    def update(self, observations: torch.Tensor, weight: float) -> None:
        std, mean = torch.std_mean(observations.flatten(0, -2), 0)
        self.mean.lerp_(mean, weight)
        self.std.lerp_(std + 0.01, weight)


def make_networks(standardize: Standardize, actions: int) -> tuple[ProbabilisticActor, ValueOperator]:
    inputs = len(standardize.mean)
    means = MLP(inputs, actions, num_cells=[64, 64])
    nn.init.orthogonal_(means[-1].weight, 0.01)
    network = nn.Sequential(standardize, means, AddStateIndependentNormalScale(actions, init_value=math.log(0.6)))
    actor = ProbabilisticActor(  # MuJoCo clips an action to its range
        TensorDictModule(network, ["observation"], ["loc", "scale"]),
        in_keys=["loc", "scale"],
        distribution_class=IndependentNormal,
        default_interaction_type=InteractionType.RANDOM,
        return_log_prob=True,
    )
    return actor, ValueOperator(nn.Sequential(standardize, MLP(inputs, 1, num_cells=[64, 64])), in_keys=["observation"])


def learn(batch: TensorDictBase, advantage: GAE, loss: ClipPPOLoss, optimizer: torch.optim.Optimizer) -> None:
    batch["next", "reward"] = batch["next", "reward"] * REWARD_SCALE
    with torch.no_grad():
        advantage(batch)
    frames = batch.select("observation", "action", "action_log_prob", "advantage", "value_target").reshape(-1)
    for _ in range(EPOCHS):
        for minibatch in frames[torch.randperm(len(frames))].chunk(MINIBATCHES):
            losses = loss(minibatch)
            optimizer.zero_grad()
            (losses["loss_objective"] + losses["loss_critic"]).backward()
            nn.utils.clip_grad_norm_(loss.parameters(), 1.0)
            optimizer.step()


def train(args: argparse.Namespace) -> list[tuple[int, float]]:
    """Return the frame count and the mean return of each round of episodes."""
    torch.manual_seed(args.seed)
    env = make_env(args.domain, args.task, args.seed)
    standardize = Standardize(env.observation_spec["observation"].shape[-1])
    actor, critic = make_networks(standardize, env.action_spec.shape[-1])
    advantage = GAE(gamma=0.98, lmbda=0.9, value_network=critic, deactivate_vmap=True)
    loss = ClipPPOLoss(actor, critic, normalize_advantage=True, entropy_bonus=False, functional=False)
    optimizer = torch.optim.Adam(loss.parameters(), LEARNING_RATE, fused=True)
    batches = math.ceil(args.frames / (ENVS * STEPS_PER_BATCH))
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, batches)
    collector = Collector(env, actor, frames_per_batch=ENVS * STEPS_PER_BATCH, auto_register_policy_transforms=False)

    points = []
    for count, batch in zip(range(1, batches + 1), collector, strict=False):
        if len(returns := batch["next", "episode_reward"][batch["next", "done"]]):
            points.append((count * batch.numel(), returns.mean().item()))
            print("{:>9} frames, return {:.0f}".format(*points[-1]), flush=True)
        learn(batch.copy(), advantage, loss, optimizer)
        standardize.update(batch["observation"], 1 / count)
        schedule.step()
    collector.shutdown()
    return points


def plot(points: list[tuple[int, float]], title: str, file: Path) -> None:
    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.subplots()
    axes.plot([frames for frames, _ in points], [value for _, value in points])
    axes.set(title=title, xlabel="frames", ylabel=f"training return, mean of {ENVS} envs")
    file.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(file)


def main(argv: list[str] | None = None) -> list[tuple[int, float]]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--domain", default="cheetah")
    parser.add_argument("--task", default="run")
    parser.add_argument("--frames", type=int, default=1_200_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("runs/ppo_dmcontrol"), help="for the plot")
    args = parser.parse_args(argv)
    if args.frames <= 0:
        parser.error("--frames must be positive")
    os.environ.setdefault("MUJOCO_GL", "off")
    torch.set_num_threads(1)  # more do not help networks this small, and would spin while the physics runs

    points = train(args)
    plot(points, f"PPO on {args.domain}-{args.task}", args.out / "returns.png")
    print(f"Saved {args.out / 'returns.png'}")
    return points


if __name__ == "__main__":
    main()
