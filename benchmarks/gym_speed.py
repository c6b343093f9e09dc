"""Gymnasium's envs against stock: python benchmarks/gym_speed.py [PART OF A ROW'S NAME]

CPU time of a step with its share of resets, on actions that were drawn beforehand. A ParallelEnv's is wall time.
"""

import functools
import importlib.util
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule
from timing import Work, stock, stock_and_plugin
from torchrl import envs
from torchrl.collectors import Collector
from torchrl.modules import MLP, ProbabilisticActor, TanhNormal

CARTPOLE, CHEETAH = (functools.partial(envs.GymEnv, name) for name in ("CartPole-v1", "HalfCheetah-v5"))


def transformed(make: Callable[[], Any]) -> envs.EnvBase:
    return envs.TransformedEnv(make(), envs.Compose(envs.DoubleToFloat(), envs.RewardSum(), envs.StepCounter()))


def atari() -> envs.EnvBase:
    """The transforms of torchrl's DQN and PPO scripts. Resize needs torchvision."""
    shrink = envs.Resize(84, 84) if importlib.util.find_spec("torchvision") else envs.Compose()
    transforms = envs.Compose(
        envs.NoopResetEnv(noops=30, random=True),
        envs.EndOfLifeTransform(),
        envs.SignTransform(in_keys=["reward"]),
        *(envs.ToTensorImage(), envs.GrayScale(), shrink, envs.CatFrames(N=4, dim=-3)),
        *(envs.RewardSum(), envs.StepCounter(max_steps=4500), envs.DoubleToFloat()),
    )
    return envs.TransformedEnv(envs.GymEnv("ALE/Pong-v5", from_pixels=True, frame_skip=4), transforms)


def as_in_ppo() -> envs.EnvBase:
    normalised = (
        envs.VecNorm(["observation"], decay=0.99999, eps=1e-2),
        envs.ClipTransform(["observation"], low=-10, high=10),
    )
    counted = (envs.RewardSum(), envs.StepCounter(), envs.DoubleToFloat(["observation"]))
    return envs.TransformedEnv(CHEETAH(device="cpu"), envs.Compose(*normalised, *counted))


def as_in_sac() -> envs.EnvBase:
    base = envs.ParallelEnv(1, envs.EnvCreator(lambda: CHEETAH(device="cpu")), serial_for_single=True)
    transforms = envs.Compose(envs.InitTracker(), envs.StepCounter(1000), envs.DoubleToFloat(), envs.RewardSum())
    return envs.TransformedEnv(base, transforms)


def stepping(make: Callable[[], Any], steps: int) -> Work:
    (env := make()).set_seed(0)
    torch.manual_seed(0)
    actions = [env.action_spec.rand() for _ in range(steps)]
    data = env.reset()

    def work() -> None:
        nonlocal data
        for action in actions:
            _, data = env.step_and_maybe_reset(data.set("action", action))

    return work


def collecting(make: Callable[[], Any], steps: int, **options: Any) -> Work:
    (env := make()).set_seed(0)
    torch.manual_seed(0)
    network = torch.nn.Sequential(MLP(17, 12, num_cells=[64, 64]), NormalParamExtractor())
    policy = ProbabilisticActor(
        TensorDictModule(network, ["observation"], ["loc", "scale"]),
        in_keys=["loc", "scale"],
        distribution_class=TanhNormal,
        return_log_prob=True,
    )
    return iter(Collector(env, policy, frames_per_batch=steps, **options)).__next__


def in_this_process(set_up: Callable[[], Work]) -> tuple[float, float]:
    return stock_and_plugin(set_up, rounds=15)


def in_workers(set_up: Callable[[], Work], rounds: int = 9) -> tuple[float, float]:
    """Wall time, since the work is done in other processes."""
    with stock():
        of_stock = set_up()
        of_stock()
    (ours := set_up())()
    seconds = []
    for _ in range(rounds):
        with stock():
            before = _wall_time(of_stock)
        seconds.append((before, _wall_time(ours)))
    before, after = map(statistics.median, zip(*seconds, strict=True))
    return before, after


def _wall_time(work: Work) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


_on_cpu = functools.partial(collecting, device="cpu")
# How it is timed, the work, the env, and the steps in a round.
ROWS: dict[str, tuple[Any, ...]] = {
    "CartPole": (in_this_process, stepping, CARTPOLE, 1000),
    "HalfCheetah": (in_this_process, stepping, CHEETAH, 1000),
    "CartPole under three transforms": (in_this_process, stepping, lambda: transformed(CARTPOLE), 300),
    "HalfCheetah under three transforms": (in_this_process, stepping, lambda: transformed(CHEETAH), 300),
    "A SerialEnv of 64 HalfCheetahs": (in_this_process, stepping, lambda: envs.SerialEnv(64, CHEETAH), 10),
    "A ParallelEnv of 2 HalfCheetahs": (in_workers, stepping, lambda: envs.ParallelEnv(2, CHEETAH), 100),
    "Pong under the usual transforms": (in_this_process, stepping, atari, 30),
    "torchrl's PendulumEnv": (in_this_process, stepping, envs.PendulumEnv, 200),
    "A Collector, three transforms": (in_this_process, collecting, lambda: transformed(CHEETAH), 200),
    "A Collector as in ppo_mujoco": (in_this_process, _on_cpu, as_in_ppo, 200),
    "A Collector as in sac": (in_this_process, _on_cpu, as_in_sac, 200),
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    print("| Work | Stock | Plugin | Speed |\n|---|---:|---:|---:|")
    for name, (compare, work, make, steps) in ROWS.items():
        if "".join(sys.argv[1:]) in name:
            before, after = (seconds / steps * 1e6 for seconds in compare(functools.partial(work, make, steps)))
            print(f"| {name} | {before:.0f} us | {after:.0f} us | {before / after:.2f}x |", flush=True)
