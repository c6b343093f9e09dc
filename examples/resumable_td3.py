"""TD3 in a hand-written loop, with prioritized 3-step replay and a learning-rate schedule.

Kill it at any moment and start it again: it ends with the weights of a run that was never stopped.
Apart from its first import, this is ordinary torchrl.
"""

import torchrl_devicefix  # noqa: F401, I001

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict.nn import TensorDictSequential
from torchrl import envs
from torchrl.checkpoint import Checkpoint
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, TensorDictPrioritizedReplayBuffer
from torchrl.envs.transforms import MultiStepTransform
from torchrl.modules import MLP, Actor, AdditiveGaussianModule, TanhModule, ValueOperator
from torchrl.objectives import SoftUpdate, TD3Loss

RANDOM_BATCHES, GAMMA = 2, 0.99


def build(args: argparse.Namespace) -> dict[str, Any]:
    """All that the run remembers, by name."""
    torch.manual_seed(args.seed)
    np.random.seed(args.seed)  # the prioritized sampler draws from it
    env = envs.TransformedEnv(envs.GymEnv(args.env), envs.Compose(envs.DoubleToFloat(), envs.RewardSum()))
    env.set_seed(args.seed)
    spec, observations = env.action_spec, env.observation_spec["observation"].shape[-1]

    network = MLP(observations, spec.shape[-1], num_cells=[64, 64], activation_class=torch.nn.ReLU)
    actor = TensorDictSequential(Actor(network), TanhModule(in_keys=["action"], spec=spec))
    noise = AdditiveGaussianModule(spec, sigma_init=0.5, annealing_num_steps=args.batches * args.batch_frames)
    critic = MLP(observations + spec.shape[-1], 1, num_cells=[64, 64], activation_class=torch.nn.ReLU)
    loss = TD3Loss(actor, ValueOperator(critic, in_keys=["observation", "action"]), action_spec=spec).to(args.device)
    loss.make_value_estimator(gamma=GAMMA)
    optimizer = torch.optim.Adam(loss.parameters(), lr=2e-3)
    return {
        "collector": Collector(
            env,
            TensorDictSequential(actor, noise).to(args.device),
            frames_per_batch=args.batch_frames,
            init_random_frames=RANDOM_BATCHES * args.batch_frames,
            storing_device="cpu",
            auto_register_policy_transforms=False,
        ),
        "buffer": TensorDictPrioritizedReplayBuffer(
            alpha=0.6, beta=0.4, storage=LazyTensorStorage(20_000), transform=MultiStepTransform(3, GAMMA)
        ),
        "loss": loss,
        "noise": noise,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.batches),
        "updater": SoftUpdate(loss, tau=0.02),
        "progress": {"batches": 0, "return": 0.0},
    }


def train_on_a_batch(run: dict[str, Any], args: argparse.Namespace) -> None:
    batch = run["collector"].next()
    run["buffer"].extend(batch)
    run["noise"].step(batch.numel())
    for _ in range(args.updates):
        sample = run["buffer"].sample(128).to(args.device)
        losses = run["loss"](sample)
        run["optimizer"].zero_grad()
        (losses["loss_actor"] + losses["loss_qvalue"]).backward()
        run["optimizer"].step()
        run["updater"].step()
        run["buffer"].update_priority(sample["index"].cpu(), sample["td_error"].cpu())
    run["scheduler"].step()
    run["progress"]["batches"] += 1
    if len(returns := batch["next", "episode_reward"][batch["next", "done"]]):
        run["progress"]["return"] = returns.mean().item()


def parse(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", default="InvertedPendulum-v5")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--batches", type=int, default=40)
    parser.add_argument("--batch-frames", type=int, default=200)
    parser.add_argument("--updates", type=int, default=100, help="for each batch")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("runs/resumable_td3"), help="the checkpoint")
    return parser.parse_args(argv)


def main(args: argparse.Namespace) -> None:
    torch.set_num_threads(1)  # more do not help networks this small
    run = build(args)
    checkpoint = Checkpoint(**run)
    if args.out.exists():
        checkpoint.load(args.out)
        print(f"Resumed after {run['progress']['batches']} batches")
    while run["progress"]["batches"] < args.batches:
        train_on_a_batch(run, args)
        checkpoint.save(args.out)
        print("Batch {batches}: return {return:.0f}".format(**run["progress"]), flush=True)
    run["collector"].shutdown()


if __name__ == "__main__":
    main(parse())
