"""Whole training loops against stock and two peers: python benchmarks/training.py [SAC TD3 PPO DQN]

Each contender collects from one Gymnasium env and trains on what it has collected, with the same networks, batch size
and updates for each frame. CPU time on one thread, after the first 2,048 frames and one round of training.
Stable-Baselines3 is timed where it is installed.
"""

import contextlib
import functools
import importlib.util
import itertools
import logging
import sys
import warnings
from typing import NamedTuple

import gymnasium
import learners
import torch
from learners import EPSILON, GAMMA, ROWS, SIZES
from tensordict.nn import TensorDictSequential
from timing import Work, median_seconds, stock
from torchrl import envs, modules
from torchrl.collectors import Collector
from torchrl.objectives.value import GAE

LAMBDA, EPOCHS = 0.95, 10


class Round(NamedTuple):
    env: str
    frames: int
    updates: int


ROUNDS = {
    "SAC": Round("HalfCheetah-v5", 64, 64),
    "TD3": Round("HalfCheetah-v5", 64, 64),
    "PPO": Round("HalfCheetah-v5", ROWS, EPOCHS * ROWS // SIZES["PPO"][1]),
    "DQN": Round("CartPole-v1", 1024, 128),
}


def with_torchrl(name: str) -> Work:
    task, frames, updates = ROUNDS[name]
    update, buffer, policy, critic = learners.torchrl_learner(name, *SIZES[name])
    transforms = envs.Compose(envs.DoubleToFloat(), envs.RewardSum(), envs.StepCounter())
    (env := envs.TransformedEnv(envs.GymEnv(task), transforms)).set_seed(0)
    if name == "TD3":
        policy = TensorDictSequential(policy, modules.AdditiveGaussianModule(env.action_spec, 0.1, 0.1))
    elif name == "DQN":
        policy = TensorDictSequential(policy, modules.EGreedyModule(env.action_spec, EPSILON, EPSILON))
    prepare = GAE(gamma=GAMMA, lmbda=LAMBDA, value_network=critic) if name == "PPO" else torch.nn.Identity()
    collector = iter(Collector(env, policy, frames_per_batch=frames))

    def collect() -> None:
        with torch.no_grad():
            buffer.extend(prepare(next(collector)))

    return rounds_of(collect, update, frames, updates)


def with_plain_torch(name: str) -> Work:
    task, frames, updates = ROUNDS[name]
    update, columns, explore, critics = learners.plain_learner(name, *SIZES[name])
    env = gymnasium.wrappers.RecordEpisodeStatistics(gymnasium.make(task))
    seen, rows = torch.from_numpy(env.reset(seed=0)[0]).float(), itertools.cycle(range(ROWS))
    observations, actions, *others = columns
    followers, rewards, ends = (torch.zeros_like(observations), *torch.zeros(2, ROWS, 1)) if name == "PPO" else others
    one_hot, cuts = torch.eye(2), [False] * ROWS

    @torch.no_grad()
    def collect() -> None:
        nonlocal seen
        for row in itertools.islice(rows, frames):
            action = explore(seen)
            if name == "PPO":
                action, others[0][row] = action
            following, rewards[row], ends[row], truncated, _ = env.step(action.numpy())
            observations[row], actions[row] = seen, one_hot[action] if name == "DQN" else action
            followers[row] = seen = torch.from_numpy(following).float()
            cuts[row] = truncated or bool(ends[row])
            if cuts[row]:
                seen = torch.from_numpy(env.reset()[0]).float()
        if name == "PPO":
            values, (_, advantages, targets) = critics[0](observations), others
            errors = (rewards + GAMMA * (1 - ends) * critics[0](followers) - values).flatten().tolist()
            for row in reversed(range(ROWS - 1)):
                errors[row] += GAMMA * LAMBDA * errors[row + 1] * (not cuts[row])
            advantages[:, 0] = torch.tensor(errors)
            targets[:] = advantages + values

    return rounds_of(collect, update, frames, updates)


def with_sb3(name: str) -> Work:
    import stable_baselines3 as sb3

    (task, frames, updates), (cells, batch) = ROUNDS[name], SIZES[name]
    options = {"train_freq": frames, "gradient_steps": updates, "learning_starts": ROWS - 1, "buffer_size": 4 * ROWS}
    if name == "PPO":
        options = {"n_steps": frames, "n_epochs": EPOCHS}
    elif name == "DQN":
        options |= {"exploration_initial_eps": EPSILON, "exploration_final_eps": EPSILON}
    model = getattr(sb3, name)("MlpPolicy", task, batch_size=batch, policy_kwargs={"net_arch": list(cells)}, **options)
    model.learn(ROWS)
    return lambda: model.learn(frames, reset_num_timesteps=False)


def rounds_of(collect: Work, update: Work, frames: int, updates: int) -> Work:
    for _ in range(ROWS // frames):
        collect()

    def work() -> None:
        collect()
        for _ in range(updates):
            update()

    return work


def row(name: str) -> str:
    builders = {"stock": with_torchrl, "plugin": with_torchrl, "plain": with_plain_torch}
    builders |= {"SB3": with_sb3} if importlib.util.find_spec("stable_baselines3") else {}
    seconds = median_seconds(
        {
            key: (contextlib.nullcontext if key == "plugin" else stock, functools.partial(build, name))
            for key, build in builders.items()
        }
    )
    speeds = [f"{seconds['stock'] / seconds[key]:.2f}x" if key in seconds else "" for key in ("plugin", "plain", "SB3")]
    return f"| {name} on {ROUNDS[name].env} | {ROUNDS[name].frames / seconds['stock']:.0f} | {' | '.join(speeds)} |"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    print("| Run | Stock, frames a second | Plugin | Plain PyTorch | Stable-Baselines3 |\n|---|---:|---:|---:|---:|")
    for algorithm in sys.argv[1:] or ROUNDS:
        print(row(algorithm), flush=True)
