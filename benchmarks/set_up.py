"""What knowing an env's set-up costs a run that never saves: python benchmarks/set_up.py

Each start is a fresh process, which wraps an env, seeds it, builds a collector and takes ten steps.
"""

import dataclasses
import datetime
import multiprocessing
import resource
import statistics
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import gymnasium
import numpy as np
from timing import stock
from torchrl.collectors import Collector
from torchrl.envs import GymEnv, GymWrapper, SerialEnv

RECORDS = 200_000


@dataclasses.dataclass
class Record:
    price: float
    volume: int
    name: str


class Holding(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(-1, 1, (1,)), gymnasium.spaces.Discrete(2)

    def __init__(self, data: Any) -> None:
        self.data = data

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[Any, ...]:
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action: Any) -> tuple[Any, ...]:
        return np.zeros(1, np.float32), 0.0, False, False, {}


DATA: dict[str, Callable[[], Any]] = {
    "200,000 dicts": lambda: [{"price": float(i), "volume": i, "name": f"item {i}"} for i in range(RECORDS)],
    "200,000 dicts with a date": lambda: [
        {"price": float(i), "day": datetime.date.fromordinal(i + 1)} for i in range(RECORDS)
    ],
    "200,000 dataclasses": lambda: [Record(float(i), i, f"item {i}") for i in range(RECORDS)],
    "An array of 200 MB": lambda: np.ones(25_000_000),
    "Windows on 13 MB": lambda: np.lib.stride_tricks.sliding_window_view(np.ones((100_000, 16)), 128, axis=0),
}


def start(data: Any) -> None:
    (env := GymWrapper(Holding(data))).set_seed(0)
    Collector(env, frames_per_batch=10).next()


def cost(name: str) -> tuple[float, float]:
    start(None)
    data = DATA[name]()
    seconds, peak = time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    start(data)
    return time.process_time() - seconds, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak) / 1024


def in_a_process(name: str) -> tuple[float, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(cost, name).result()


def first_steps() -> float:
    (env := SerialEnv(8, lambda: GymEnv("HalfCheetah-v5"))).start()
    seconds = time.process_time()
    env.set_seed(0)
    env.rollout(150)
    return time.process_time() - seconds


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print("| The env holds | More time than stock | More memory |\n|---|---:|---:|")
    for name in DATA:
        with stock():
            of_stock = in_a_process(name)
        seconds, megabytes = np.median([in_a_process(name) for _ in range(3)], axis=0) - of_stock
        print(f"| {name} | {seconds:.2f} s | {megabytes:.0f} MB |")
    ratios = []
    for _ in range(9):
        with stock():
            seconds = first_steps()
        ratios.append(seconds / first_steps())
    print(f"\nThe first 150 steps of a SerialEnv of 8 HalfCheetahs: {statistics.median(ratios):.2f}x stock's speed")
