"""Train SAC on DMControl's cartpole-swingup with stacked frames. Evaluate, checkpoint and resume, on any device.

Apart from its first import, `declare_pure` and the recorder's `statistics_from`, this is ordinary torchrl.
"""

import torchrl_devicefix  # noqa: I001

import argparse
import os
import sys
import warnings
from pathlib import Path

import torch
from matplotlib.figure import Figure
from tensordict import TensorDictBase
from tensordict.nn import InteractionType, NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl import envs
from torchrl.checkpoint import Checkpoint
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
from torchrl.modules import MLP, ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives import SACLoss, SoftUpdate
from torchrl.trainers import LogValidationReward, ReplayBufferTrainer, Trainer, UpdateWeights

FRAMES_PER_BATCH, UPDATES_PER_BATCH, RANDOM_FRAMES, BATCHES_PER_EVALUATION = 100, 100, 1000, 5
EPISODES, BUFFER_FRAMES, STACK, IMAGE_SIZE, FEATURES = 2, 20_000, 3, 48, 64


def make_env(pixels: bool, seed: int) -> envs.TransformedEnv:
    """An episode has 125 frames of 8 simulator steps each. A return is at most 1000."""
    if pixels:
        size = {"height": IMAGE_SIZE, "width": IMAGE_SIZE}
        base = envs.DMControlEnv("cartpole", "swingup", frame_skip=8, from_pixels=True, render_kwargs=size)
        observe = [
            envs.PermuteTransform((-1, -3, -2), in_keys=["pixels"]),
            envs.RenameTransform(["pixels"], ["observation"]),
            envs.CatFrames(STACK, dim=-3, in_keys=["observation"]),
        ]
    else:
        base = envs.DMControlEnv("cartpole", "swingup", frame_skip=8)
        observe = [
            envs.CatTensors(["position", "velocity"], "observation"),
            envs.ObservationNorm(in_keys=["observation"], standard_normal=True),
            envs.CatFrames(STACK, dim=-1, in_keys=["observation"]),
        ]
    env = envs.TransformedEnv(base, envs.Compose(envs.DoubleToFloat(), *observe))
    env.set_seed(seed)
    return env


@torchrl_devicefix.declare_pure  # so that the calls of the policy and the loss are replayed
class Network(nn.Module):
    """An MLP on the observation and any further inputs, behind a small CNN if the observation is an image."""

    def __init__(self, shape: torch.Size, further_inputs: int, outputs: int) -> None:
        super().__init__()
        self.cnn = None
        if len(shape) == 3:
            layers = [nn.Conv2d(shape[0], 16, 4, 4), nn.ReLU(), nn.Conv2d(16, 16, 3, 2), nn.ReLU(), nn.Flatten(-3)]
            size = nn.Sequential(*layers)(torch.zeros(shape)).numel()
            self.cnn = nn.Sequential(*layers, nn.Linear(size, FEATURES), nn.LayerNorm(FEATURES), nn.Tanh())
        inputs = shape[0] if self.cnn is None else FEATURES
        self.mlp = MLP(inputs + further_inputs, outputs, num_cells=[128, 128], activation_class=nn.ReLU)

    def forward(self, observation: torch.Tensor, *further: torch.Tensor) -> torch.Tensor:
        if self.cnn is not None:
            images = observation.reshape(-1, *observation.shape[-3:]) / 255
            observation = self.cnn(images).reshape(*observation.shape[:-3], FEATURES)
        return self.mlp(observation, *further)


class ReturnCurve(LogValidationReward):
    """The recorder, remembering the frame count and the return of each evaluation."""

    def __init__(self, **kwargs: object) -> None:
        super().__init__(record_interval=BATCHES_PER_EVALUATION, record_episodes=EPISODES, **kwargs)
        self.points: list[list[float]] = []

    def __call__(self, batch: TensorDictBase | None) -> dict | None:
        if result := super().__call__(batch):
            frames = len(self.points) * BATCHES_PER_EVALUATION * FRAMES_PER_BATCH
            self.points.append([frames, float(result["total_r_evaluation"])])
            return {"return": self.points[-1][1], "log_pbar": True}
        return None


def make_trainer(args: argparse.Namespace, device: torch.device) -> tuple[Trainer, ReturnCurve]:
    torch.manual_seed(args.seed)
    env = make_env(args.pixels, args.seed)
    for transform in env.transform:
        if isinstance(transform, envs.ObservationNorm):
            transform.init_stats(500)
    shape, actions = env.observation_spec["observation"].shape, env.action_spec.shape[-1]

    # Build on the CPU. One move of the loss takes the actor, its spec and the target networks along.
    gaussian = nn.Sequential(Network(shape, 0, 2 * actions), NormalParamExtractor())
    actor = ProbabilisticActor(
        TensorDictModule(gaussian, ["observation"], ["loc", "scale"]),
        in_keys=["loc", "scale"],
        spec=env.action_spec,
        distribution_class=TanhNormal,
        default_interaction_type=InteractionType.RANDOM,
    )
    critic = ValueOperator(Network(shape, actions, 1), in_keys=["observation", "action"])
    loss = SACLoss(actor, critic, alpha_init=0.3).to(device)
    target_updater = SoftUpdate(loss, tau=0.01)

    # The simulator and the replay buffer stay on the CPU, wherever the networks are.
    collector = Collector(
        env,
        actor,
        frames_per_batch=FRAMES_PER_BATCH,
        init_random_frames=RANDOM_FRAMES,
        policy_device=device,
        storing_device="cpu",
        auto_register_policy_transforms=False,
    )
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(BUFFER_FRAMES), batch_size=128)
    curve = ReturnCurve(
        policy_exploration=actor, environment=make_env(args.pixels, args.seed + 1), statistics_from=collector
    )
    trainer = Trainer(
        collector=collector,
        total_frames=args.frames,
        frame_skip=1,
        optim_steps_per_batch=UPDATES_PER_BATCH,
        loss_module=loss,
        optimizer=torch.optim.Adam(loss.parameters(), lr=2e-3),
        checkpoint=Checkpoint(returns=curve.points),
        save_trainer_file=args.out / "checkpoint",
        save_trainer_interval=2000,
    )
    ReplayBufferTrainer(buffer, device=device).register(trainer)
    UpdateWeights(collector).register(trainer)
    trainer.register_op("post_optim", target_updater.step)
    curve.register(trainer)
    return trainer, curve


def choose_device(name: str | None) -> torch.device:
    if name is None:
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    if name.startswith("sim"):
        from torchrl_devicefix.testing import simulated_device

        simulated_device()
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        sys.exit(f"Cannot use --device {name}: {error}")


def plot(points: list[list[float]], file: Path) -> None:
    axes = Figure(figsize=(6, 3.5), layout="constrained").subplots()
    axes.plot(*zip(*points, strict=True), marker=".")
    axes.set(title="SAC on cartpole-swingup", xlabel="frames", ylabel="evaluation return", ylim=(0, 1000))
    axes.figure.savefig(file)


def main(argv: list[str] | None = None) -> Trainer:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="cpu, cuda, mps, sim, ... (default: an accelerator if there is one)")
    parser.add_argument("--frames", type=int, default=5000, help="train until this many frames are collected")
    parser.add_argument("--pixels", action="store_true", help="learn from images, which needs OpenGL")
    parser.add_argument("--resume", action="store_true", help="go on from the checkpoint in --out")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("runs/sac_dmcontrol"), help="for the checkpoint and plot")
    args = parser.parse_args(argv)
    if args.frames <= 0:
        parser.error("--frames must be positive")
    if args.resume and not (args.out / "checkpoint").exists():
        parser.error(f"there is no checkpoint in {args.out} to resume from")
    if not args.pixels:
        os.environ.setdefault("MUJOCO_GL", "off")
        torch.set_num_threads(1)  # more do not help networks this small
    elif sys.platform == "linux":
        os.environ.setdefault("MUJOCO_GL", "egl")

    warnings.filterwarnings("ignore", "The '.*' hook stage")  # about torchrl's own hooks
    device = choose_device(args.device)
    print(f"Training on {device}")
    trainer, curve = make_trainer(args, device)
    if args.resume:
        trainer.load_from_file(args.out / "checkpoint")
        print(f"Resumed at {trainer.collected_frames} frames")
    else:
        curve(None)
    if trainer.collected_frames < args.frames:
        with trainer.stop_on_signal():  # Ctrl-C ends the batch and saves
            trainer.train()

    plot(curve.points, args.out / "returns.png")
    (_, before), (frames, after) = curve.points[0], curve.points[-1]
    print(f"\nEvaluation return: {before:.0f} before training, {after:.0f} after {frames} frames")
    print(f"Saved {args.out / 'checkpoint'} and {args.out / 'returns.png'}")
    return trainer


if __name__ == "__main__":
    main()
