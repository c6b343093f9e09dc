"""What saving costs a Gymnasium env: python benchmarks/gym_state.py

CPU time of a step with its share of resets, as a ratio to stock torchrl, and the time and size of a save.
"""

import statistics
import time
from collections.abc import Callable

from torchrl.envs import GymEnv

import torchrl_devicefix

NAMES = ("CartPole-v1", "Taxi-v4", "HalfCheetah-v5", "Humanoid-v5")


def seconds(function: Callable[[], object], repeats: int = 1) -> float:
    start = time.process_time()
    for _ in range(repeats):
        function()
    return (time.process_time() - start) / repeats


def row(name: str) -> str:
    envs, times = {}, {True: [], False: []}
    for fixed in (True, False):
        torchrl_devicefix.patch(only="gym") if fixed else torchrl_devicefix.unpatch()
        env = envs[fixed] = GymEnv(name)
        env.set_seed(0)
        env.rollout(120, break_when_any_done=False)
    for fixed in (True, False) * 15:
        torchrl_devicefix.patch(only="gym") if fixed else torchrl_devicefix.unpatch()
        times[fixed].append(seconds(lambda env=envs[fixed]: env.rollout(100, break_when_any_done=False)))
    ratio = statistics.median(ours / stock for ours, stock in zip(times[True], times[False], strict=True))

    torchrl_devicefix.patch(only="gym")
    env, fresh = envs[True], GymEnv(name)
    first = seconds(lambda: (fresh.set_seed(0), fresh.rollout(100, break_when_any_done=False))) - min(times[True])
    state = env.get_simulation_state()
    save, load = seconds(env.get_simulation_state, 5), seconds(lambda: env.set_simulation_state(state), 5)
    size = len(state["data"]) / 1000
    return (
        f"| {name} | {ratio:.2f} | {first * 1e3:.0f} ms | {save * 1e3:.0f} ms | {load * 1e3:.0f} ms | {size:.0f} kB |"
    )


if __name__ == "__main__":
    print("| env | step, against stock | once, at the start | save | load | size |\n|---|---:|---:|---:|---:|---:|")
    print(*map(row, NAMES), sep="\n")
