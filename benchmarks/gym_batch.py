"""GymEnv(name, num_envs=64) against the physics alone, EnvPool and stock: python benchmarks/gym_batch.py [table ...]

EnvPool is timed where it is installed. The times are wall times, so run this on an idle machine. On a busy one,
``--cpu-time --threads 1`` gives ratios that hold better. The table ``stock`` starts 64 processes, and is not a default.
"""

import argparse
import contextlib
import functools
import importlib.util
import itertools
import logging
import multiprocessing
import time

import dm_control_batch
import gymnasium
import mujoco
import numpy as np
import torch
from dm_control_batch import ENVS, microseconds, plugin, redrawn_masses, resident_kilobytes
from mujoco.batch import Batch
from timing import Work, stock
from torchrl.envs import Compose, DoubleToFloat, EnvBase, GymEnv, RewardSum, StepCounter, TransformedEnv

NAMES = ("HalfCheetah-v5", "Hopper-v5", "Ant-v5", "Humanoid-v5")
STEPS = 40


def random_actions(name: str) -> np.ndarray:
    space = gymnasium.make(name).action_space
    return np.random.default_rng(0).uniform(space.low, space.high, (100, ENVS, *space.shape)).astype(np.float32)


def batch(name: str, threads: int) -> EnvBase:
    return GymEnv(name, num_envs=ENVS, num_threads=threads)


def stepping(env: EnvBase, name: str, steps: int = STEPS) -> Work:
    env.set_seed(0)
    return dm_control_batch.stepping(env, steps, random_actions(name))


def with_envpool(name: str, threads: int) -> Work:
    import envpool

    env = envpool.make_gymnasium(name, num_envs=ENVS, num_threads=threads, seed=0)
    source = itertools.cycle(random_actions(name).astype(np.float64))
    env.reset()
    return lambda: [env.step(action) for action in itertools.islice(source, STEPS)]


def physics_only(name: str, threads: int, rounds: int) -> Work:
    """The very states and actions that the batch steps from, with no observation, no reward and no reset."""
    core, vector = gymnasium.make(name).unwrapped, batch(name, threads).base_env._env
    pool, has_ended, steps = vector._episodes.pool, np.zeros(ENVS, bool), []
    vector.reset(seed=0)
    for action in itertools.islice(itertools.cycle(random_actions(name)), rounds * STEPS):
        steps.append((pool.state.copy(), action, np.flatnonzero(~has_ended)))
        has_ended = np.logical_or(*vector.step(action)[2:4])
    physics, source = Batch(core.model, ENVS, threads, persistent=True), iter(steps)
    ctrl = physics.bind("ctrl")

    def work() -> None:
        for state, action, ids in itertools.islice(source, STEPS):
            physics.state[:], ctrl[:] = state, action
            physics.step(ids, core.frame_skip)

    return work


def print_steps(options: argparse.Namespace) -> None:
    columns = ["physics only", "num_envs", "with 3 transforms", *(["EnvPool"] * options.has_envpool)]
    print(f"| us for each env | {' | '.join(columns)} |\n|---|{'---:|' * len(columns)}")
    for name in options.names:
        transformed = TransformedEnv(batch(name, options.threads), Compose(DoubleToFloat(), RewardSum(), StepCounter()))
        works = [physics_only(name, options.threads, options.rounds + 1)]
        works += [stepping(env, name) for env in (batch(name, options.threads), transformed)]
        works += [with_envpool(name, options.threads)] if options.has_envpool else []
        for work in works:  # until the episodes are out of step
            work()
        contenders = {column: (plugin, work, ENVS * STEPS) for column, work in zip(columns, works, strict=True)}
        least, *others = microseconds(contenders, options.rounds).values()
        print(f"| {name} | {least:.1f} | {' | '.join(f'{own:.1f} ({own / least:.2f}x)' for own in others)} |")


def print_building(options: argparse.Namespace) -> None:
    """With the first steps, which touch most of the memory."""
    print("| 64 envs | seconds to build | MB for each env |\n|---|---:|---:|")
    kept = [GymEnv(options.names[0], num_envs=1)]  # for the imports, and so that no memory is used twice
    for name in options.names:
        before, start = resident_kilobytes(), dm_control_batch.clock()
        kept.append(env := batch(name, options.threads))
        seconds = dm_control_batch.clock() - start
        stepping(env, name, 10)()
        print(f"| {name} | {seconds:.2f} | {(resident_kilobytes() - before) / ENVS / 1000:.2f} |")


def print_redrawn(options: argparse.Namespace) -> None:
    """Each round has one whole episode of each env."""
    plain, redrawn = (batch(name := "HalfCheetah-v5", options.threads) for _ in range(2))
    redrawn.redraw_model(redrawn_masses)
    works = {"plain": stepping(plain, name, 1000), "redrawn": stepping(redrawn, name, 1000)}
    before, after = microseconds({key: (plugin, work, ENVS * 1000) for key, work in works.items()}, 3).values()
    print("| us for each env | plain | masses redrawn |\n|---|---:|---:|")
    print(f"| {name} | {before:.1f} | {after:.1f} ({after / before:.2f}x) |")


def print_stock(options: argparse.Namespace) -> None:
    """In wall time only. The workers are forked, since spawning them takes minutes."""
    multiprocessing.set_start_method("fork", force=True)
    print("| us for each env | stock | plugin |\n|---|---:|---:|")
    for name in options.names:
        with stock():
            before = stepping(env := GymEnv(name, num_envs=ENVS), name)
        with contextlib.closing(env):
            frames, after = ENVS * STEPS, stepping(batch(name, options.threads), name)
            slow, fast = microseconds({"stock": (stock, before, frames), "": (plugin, after, frames)}, 3).values()
        print(f"| {name} | {slow:.0f} | {fast:.1f} ({slow / fast:.1f}x) |")


TABLES = {"building": print_building, "steps": print_steps, "redrawn": print_redrawn, "stock": print_stock}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", metavar="table", help=f"any of {', '.join(TABLES)}")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--names", nargs="+", default=NAMES)
    parser.add_argument("--cpu-time", action="store_true", help="of this process, so not of stock's workers")
    arguments = parser.parse_args()
    arguments.has_envpool = importlib.util.find_spec("envpool") is not None
    dm_control_batch.clock = time.process_time if arguments.cpu_time else time.perf_counter
    torch.set_num_threads(1)
    logging.getLogger("torchrl").setLevel(logging.ERROR)
    mujoco.set_mju_user_warning(functools.partial(logging.getLogger("mujoco").debug, "%s"))
    for table in arguments.tables or ("building", "steps", "redrawn"):
        TABLES[table](arguments)
        print()
