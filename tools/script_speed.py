"""Time torchrl's own training scripts, unedited: python tools/script_speed.py TORCHRL_CHECKOUT [NAME ...]

Each script runs in two processes, on stock and with the plugin, which take turns batch by batch. Start-up lasts until
the first batch has been trained on. The speed is the ratio of the times after it. No fix is switched off.

The runs are cut short, with the scripts' own number of updates for each frame, and sac gets one env in place of eight.
So that final weights can be compared, both processes are seeded, and stock's prefetching thread fetches each batch as
soon as it is ordered. Otherwise it races with the loss for random numbers, and two runs on stock differ.
"""

from __future__ import annotations

import argparse
import contextlib
import cProfile
import hashlib
import importlib
import multiprocessing
import os
import random
import runpy
import sys
import tempfile
import time
from concurrent import futures
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Script:
    path: str
    frames_per_batch: int
    batches: int
    overrides: str


SCRIPTS = {
    "sac": Script("sac/sac.py", 200, 10, "collector.init_random_frames=200 collector.env_per_collector=1"),
    "ppo_mujoco": Script("ppo/ppo_mujoco.py", 2048, 6, "logger.num_test_episodes=1"),
    "dqn_cartpole": Script("dqn/dqn_cartpole.py", 1000, 16, "collector.init_random_frames=1000"),
}
SIDES = ("stock", "plugin")
#: The progress bar moves after a batch is collected, and before it is trained on.
START_UP_TURNS = 2


@dataclass
class Run:
    cpu: list[float] = field(default_factory=list)  # seconds, for each turn
    wall: list[float] = field(default_factory=list)
    weights: str = ""
    acting_fixes: list[str] = field(default_factory=list)


class Turns:
    """Stops the script at each move of its progress bar, until the other process has had its turn."""

    def __init__(self, pipe: Connection, profile: cProfile.Profile | None) -> None:
        self.pipe, self.profile, self.run = pipe, profile, Run()
        self._wait()

    def _wait(self) -> None:
        self.pipe.recv()
        self.started = time.process_time(), time.perf_counter()

    def end_turn(self, *_: object) -> None:
        self.run.cpu.append(time.process_time() - self.started[0])
        self.run.wall.append(time.perf_counter() - self.started[1])
        if self.profile:
            self.profile.disable()
        self.pipe.send(None)
        self._wait()
        if self.profile and len(self.run.cpu) >= START_UP_TURNS:
            self.profile.enable()


def run_script(side: str, script: Path, overrides: list[str], folder: str, pipe: Connection, profile: str) -> None:
    os.chdir(folder)
    with open("output", "w") as output:
        for descriptor in (1, 2):
            os.dup2(output.fileno(), descriptor)
    turns = Turns(pipe, cProfile.Profile() if profile else None)
    if side == "plugin":
        importlib.import_module("torchrl_devicefix")
    else:
        _prefetch_at_once()
    importlib.import_module("tqdm").tqdm.update = turns.end_turn
    optimizers = _watch_optimizers()
    _seed_everything()
    sys.argv, sys.path[0] = [str(script), *overrides], str(script.parent)
    runpy.run_path(str(script), run_name="__main__")
    if turns.profile:
        turns.profile.dump_stats(f"{profile}.{side}")
    weights = [weight for own in optimizers for group in own.param_groups for weight in group["params"]]
    assert weights, "The script has made no optimizer."
    turns.run.weights = hashlib.sha256(b"".join(one.detach().cpu().numpy().tobytes() for one in weights)).hexdigest()
    if side == "plugin":
        turns.run.acting_fixes = sorted(sys.modules["torchrl_devicefix.swap.effects"].fixes_that_changed_results())
    pipe.send(vars(turns.run))


def _prefetch_at_once() -> None:
    submit = futures.ThreadPoolExecutor.submit

    def submit_and_wait(*args: Any, **kwargs: Any) -> futures.Future[Any]:
        futures.wait([future := submit(*args, **kwargs)])
        return future

    futures.ThreadPoolExecutor.submit = submit_and_wait


def _watch_optimizers() -> list[Any]:
    from torch.optim import Optimizer

    optimizers, build = [], Optimizer.__init__

    def build_and_note(optimizer: Any, *args: Any, **kwargs: Any) -> None:
        build(optimizer, *args, **kwargs)
        optimizers.append(optimizer)

    Optimizer.__init__ = build_and_note
    return optimizers


def _seed_everything() -> None:
    import numpy as np
    import torch
    from gymnasium.utils import seeding

    for seed in (torch.manual_seed, np.random.seed, random.seed):
        seed(0)
    generator = seeding.np_random
    seeding.np_random = lambda seed=None: generator(seed or 0)


def compare(script: Path, overrides: list[str], profile: str) -> dict[str, Run]:
    context, runs, waiting = multiprocessing.get_context("spawn"), {}, {}
    with contextlib.ExitStack() as stack:
        for side in SIDES:
            folder, (pipe, far_end) = stack.enter_context(tempfile.TemporaryDirectory()), context.Pipe()
            process = context.Process(target=run_script, args=(side, script, overrides, folder, far_end, profile))
            process.start()
            far_end.close()
            stack.callback(process.join)
            stack.callback(process.terminate)
            waiting[side] = process, pipe, Path(folder, "output")
        while waiting:
            for side, (process, pipe, output) in list(waiting.items()):
                try:
                    pipe.send(None)
                    result = pipe.recv()
                except (EOFError, ConnectionError):
                    sys.exit(f"{script.name} has failed on the {side} side:\n{output.read_text()[-4000:]}")
                if result:
                    runs[side] = Run(**result)
                    process.join()
                    del waiting[side]
    return runs


def row(name: str, frames_per_batch: int, stock: Run, plugin: Run) -> str:
    frames = frames_per_batch * len(stock.cpu[START_UP_TURNS:])
    stock_cpu, plugin_cpu = (sum(run.cpu[START_UP_TURNS:]) for run in (stock, plugin))
    stock_wall, plugin_wall = (sum(run.wall[START_UP_TURNS:]) for run in (stock, plugin))
    cells = [
        name,
        f"{frames / stock_cpu:.0f}, {frames / plugin_cpu:.0f}",
        f"{stock_cpu / plugin_cpu:.2f}x",
        f"{stock_wall / plugin_wall:.2f}x",
        ", ".join(f"{sum(run.cpu[:START_UP_TURNS]):.1f}" for run in (stock, plugin)),
        "equal" if stock.weights == plugin.weights else "DIFFER",
        ", ".join(plugin.acting_fixes) or "none",
    ]
    return f"| {' | '.join(cells)} |"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("names", nargs="*", metavar="name", help=f"of {', '.join(SCRIPTS)}; by default all")
    parser.add_argument("--batches", type=int, help="more of them give steadier figures")
    parser.add_argument("--set", action="append", default=[], help="a further override, as replay_buffer.prb=1")
    parser.add_argument("--profile", type=Path, help="a folder for cProfile's files; it distorts the times")
    options = parser.parse_args()
    if unknown := set(options.names) - set(SCRIPTS):
        parser.error(f"There is no script named {min(unknown)}.")
    if options.batches is not None and options.batches <= START_UP_TURNS:
        parser.error(f"--batches must be above {START_UP_TURNS}, since start-up takes that many.")
    if any(override.startswith("collector.frames_per_batch") for override in options.set):
        parser.error("The frames of a batch are fixed.")
    if options.profile:
        options.profile.mkdir(parents=True, exist_ok=True)
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    print("| Script | Frames a CPU second | CPU time | Wall time | Start-up, s | Weights | Fixes that acted |")
    print("|---|---:|---:|---:|---:|---|---|", flush=True)
    all_equal = True
    for name in options.names or SCRIPTS:
        script = SCRIPTS[name]
        overrides = [
            f"collector.frames_per_batch={script.frames_per_batch}",
            f"collector.total_frames={script.frames_per_batch * (options.batches or script.batches)}",
            "logger.backend=",
            *script.overrides.split(),
            *options.set,
        ]
        profile = str(options.profile.resolve() / name) if options.profile else ""
        runs = compare(options.checkout.resolve() / "sota-implementations" / script.path, overrides, profile)
        print(row(name, script.frames_per_batch, **runs), flush=True)
        all_equal &= runs["stock"].weights == runs["plugin"].weights
    return 0 if all_equal else 1


if __name__ == "__main__":
    sys.exit(main())
