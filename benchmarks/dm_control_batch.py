"""Many DMControl envs, against a stock SerialEnv and EnvPool: python benchmarks/dm_control_batch.py [table ...]

EnvPool is timed where it is installed. The times are wall times, so run this on an idle machine. On a busy one,
``--cpu-time --threads 1`` gives ratios that hold better.
"""

import argparse
import contextlib
import copy
import functools
import gc
import importlib.util
import itertools
import logging
import os
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

os.environ.setdefault("MUJOCO_GL", "egl")

import numpy as np
import torch
import torchrl  # noqa: F401 - it imports Triton, which crashes if dm_control has loaded Mesa first
from dm_control import suite
from dm_control_speed import TASKS, cheetah, stacked, stacked_cheetah
from mujoco import mjtStage, mjtState
from mujoco.batch import Batch
from tensordict.nn import TensorDictModule
from timing import Work, stock
from torchrl.collectors import Collector
from torchrl.envs import DMControlEnv, EnvBase, ParallelEnv, SerialEnv
from torchrl.modules import MLP

ENVS = 64
EPISODE = 1000  # steps, so a round of this length has one reset of every env
SERIAL_STEPS = 20
plugin = contextlib.nullcontext
clock = time.perf_counter


def microseconds(contenders: Mapping[str, tuple[Callable, Work, int]], rounds: int) -> dict[str, float]:
    """The median time of one env's step. A contender is a context, its work, and the frames in that work."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, (context, work, frames) in contenders.items():
            with context():
                start = clock()
                work()
                times[name].append((clock() - start) / frames * 1e6)
    return {name: statistics.median(values) for name, values in times.items()}


def random_actions(size: int, width: int) -> np.ndarray:
    return np.random.default_rng(0).uniform(-1, 1, (100, size, width))


def stepping(env: EnvBase, steps: int, draws: np.ndarray | None = None) -> Work:
    draws = random_actions(*env.action_spec.shape) if draws is None else draws
    actions = torch.from_numpy(draws).to(env.action_spec.dtype).unbind()
    source, latest = itertools.cycle(actions), [env.reset()]

    def work() -> None:
        tensordict = latest.pop()
        for action in itertools.islice(source, steps):
            _, tensordict = env.step_and_maybe_reset(tensordict.set("action", action))
        latest.append(tensordict)

    return work


def with_envpool(domain: str, task: str, size: int, threads: int, steps: int) -> Work:
    import envpool

    env = envpool.make_dm(f"{domain.title()}{task.title()}-v1", num_envs=size, num_threads=threads, seed=0)
    source = itertools.cycle(random_actions(size, env.action_spec().shape[0]))
    env.reset()

    def work() -> None:
        for action in itertools.islice(source, steps):
            env.step(action)

    return work


def physics_only(domain: str, task: str, size: int, threads: int, steps: int) -> Work:
    """From the task's first states, with no observation, no reward and no reset."""
    env = suite.load(domain, task, {"random": 0})
    batch, substeps = Batch(env.physics.model.ptr, size, threads, persistent=True), env._n_sub_steps
    for row in batch.state:
        env.reset()
        row[:] = env.physics.get_state(mjtState.mjSTATE_INTEGRATION)
    ctrl, source = batch.bind("ctrl"), itertools.cycle(random_actions(size, env.physics.model.nu))

    def work() -> None:
        for action in itertools.islice(source, steps):
            ctrl[:] = action
            batch.step(nstep=substeps, stage=mjtStage.mjSTAGE_VEL)

    return work


def serial_of(single: EnvBase) -> EnvBase:
    env = SerialEnv(ENVS, lambda: copy.deepcopy(single))  # ten times sooner than building each
    env.set_seed(0)
    return env


def print_batch(options: argparse.Namespace) -> None:
    names = ["num_envs", "physics only", *(["EnvPool"] if importlib.util.find_spec("envpool") else [])]
    print(f"| task | {' | '.join(names)} |\n|---|{'---:|' * len(names)}")
    for domain, task in options.tasks:
        shape = ENVS, options.threads, EPISODE
        env = DMControlEnv(domain, task, num_envs=ENVS, num_threads=options.threads, seed=0)
        works = [stepping(env, EPISODE), physics_only(domain, task, *shape)]
        works += [with_envpool(domain, task, *shape)] if "EnvPool" in names else []
        contenders = {name: (plugin, work, ENVS * EPISODE) for name, work in zip(names, works, strict=True)}
        times = microseconds(contenders, options.rounds)
        print(f"| {domain}-{task} | {' | '.join(f'{value:.1f}' for value in times.values())} |")


def redrawn_masses(random: Any, model: Any) -> dict[str, np.ndarray]:
    return {"body_mass": model["body_mass"] * random.uniform(0.8, 1.2, len(model["body_mass"]))}


def print_redrawn(options: argparse.Namespace) -> None:
    plain, redrawn = (cheetah(num_envs=ENVS, num_threads=options.threads) for _ in range(2))
    redrawn.redraw_model(redrawn_masses)
    works = {"plain": stepping(plain, EPISODE), "redrawn": stepping(redrawn, EPISODE)}
    contenders = {name: (plugin, work, ENVS * EPISODE) for name, work in works.items()}
    before, after = microseconds(contenders, options.rounds).values()
    print("| task | plain | masses redrawn |\n|---|---:|---:|")
    print(f"| cheetah-run | {before:.1f} | {after:.1f} ({after / before:.2f}x) |")


def print_pixels(options: argparse.Namespace) -> None:
    """Milliseconds for a frame of 84 x 84."""
    render = functools.partial(suite.load("cheetah", "run").physics.render, 84, 84, 0)
    plain = functools.partial(render, render_flag_overrides={"shadow": False, "reflection": False})
    render()
    print("| cheetah-run, ms for a frame | stock | plugin |\n|---|---:|---:|")
    for name, work in {"as it is": render, "no shadows or reflections": plain}.items():
        contenders = {"stock": (stock, repeated(work, 10), 10_000), "plugin": (plugin, repeated(work, 10), 10_000)}
        print(f"| {name} | {' | '.join(f'{own:.1f}' for own in microseconds(contenders, options.rounds).values())} |")


def resident_kilobytes() -> float:
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1000


def print_sizes(options: argparse.Namespace) -> None:
    """Over the first 100 steps of an episode. The memory is what the largest batch takes more than the smallest."""
    sizes, steps = (16, ENVS, 1024), 100
    print(f"| task | {' | '.join(f'{size} envs' for size in sizes)} | kB for each env |\n|---|{'---:|' * 4}")
    kept = []  # or the next task would reuse the memory
    for domain, task in options.tasks:
        times, memory = [], []
        for size in sizes:
            before = resident_kilobytes()
            kept.append(env := DMControlEnv(domain, task, num_envs=size, num_threads=options.threads, seed=0))
            rounds = [
                microseconds({"": (plugin, stepping(env, steps), size * steps)}, 1)[""]
                for _ in range(1024 // size // 8 + 1)
            ]
            times.append(statistics.median(rounds))
            memory.append(resident_kilobytes() - before)
        each = (memory[-1] - memory[0]) / (sizes[-1] - sizes[0])
        print(f"| {domain}-{task} | {' | '.join(f'{value:.1f}' for value in times)} | {each:.0f} |")


def print_ratio(name: str, before: Work, after: Work, frames: tuple[int, int], rounds: int) -> None:
    times = microseconds({"stock": (stock, before, frames[0]), "plugin": (plugin, after, frames[1])}, rounds)
    print(f"| {name} | {times['stock']:.0f} | {times['plugin']:.1f} ({times['stock'] / times['plugin']:.1f}x) |")


def repeated(work: Work, times: int) -> Work:
    """So that the faster contender's round is about as long, and cold caches weigh no more in it."""
    return lambda: [work() for _ in range(times)]


def print_serial(options: argparse.Namespace) -> None:
    print("| SerialEnv of 64 | stock | plugin |\n|---|---:|---:|")
    for domain, task in options.tasks:
        work = stepping(serial_of(DMControlEnv(domain, task)), SERIAL_STEPS)
        work()  # each env prepares its fast path at its first step
        frames = ENVS * SERIAL_STEPS
        print_ratio(f"{domain}-{task}", work, repeated(work, 4), (frames, 4 * frames), options.rounds)


def collecting(env: EnvBase, steps: int) -> Work:
    network = MLP(in_features=17, out_features=6, num_cells=[64, 64]).double()
    policy = TensorDictModule(network, ["position", "velocity"], ["action"])
    batches = iter(Collector(env, policy, frames_per_batch=ENVS * steps, auto_register_policy_transforms=False))
    next(batches)
    return functools.partial(next, batches)


def print_uses(options: argparse.Namespace) -> None:
    print("| cheetah-run | stock | plugin |\n|---|---:|---:|")
    batch = functools.partial(cheetah, num_envs=ENVS, num_threads=options.threads)
    frames = ENVS * SERIAL_STEPS, ENVS * EPISODE
    with stock():
        before = collecting(serial_of(cheetah()), SERIAL_STEPS)
    print_ratio(
        "Collector, 64x64 MLP: SerialEnv, then num_envs", before, collecting(batch(), EPISODE), frames, options.rounds
    )
    with stock():
        before = stepping(stacked(serial_of(cheetah())), SERIAL_STEPS)
    print_ratio(
        "Transforms on top: SerialEnv, then num_envs",
        before,
        stepping(stacked(batch()), EPISODE),
        frames,
        options.rounds,
    )
    for kind, size, steps in ((SerialEnv, 16, 50), (ParallelEnv, 2, 500)):
        with stock():
            envs = [kind(size, stacked_cheetah, **({"mp_start_method": "fork"} if kind is ParallelEnv else {}))]
            before = stepping(envs[0], steps)
        envs.append(kind(size, stacked_cheetah, **({"mp_start_method": "fork"} if kind is ParallelEnv else {})))
        name = f"Transforms inside a {kind.__name__} of {size}"
        print_ratio(name, before, stepping(envs[1], steps), (size * steps,) * 2, options.rounds)
        for env in envs:
            env.close()


TABLES = {"batch": print_batch, "sizes": print_sizes, "serial": print_serial, "uses": print_uses}
TABLES |= {"redrawn": print_redrawn, "pixels": print_pixels}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", metavar="table", help=f"any of {', '.join(TABLES)}; by default all")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--tasks", nargs="+", default=TASKS, type=lambda name: name.split("-"), metavar="DOMAIN-TASK")
    parser.add_argument("--cpu-time", action="store_true", help="of this process, so not of a ParallelEnv's workers")
    arguments = parser.parse_args()
    clock = time.process_time if arguments.cpu_time else clock
    torch.set_num_threads(1)
    logging.getLogger("absl").setLevel(logging.ERROR)
    for table in arguments.tables or TABLES:
        TABLES[table](arguments)
        print()
