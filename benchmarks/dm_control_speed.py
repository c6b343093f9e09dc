"""DMControl stepping, against the bare simulator and other wrappers: python benchmarks/dm_control_speed.py

Shimmy and EnvPool are timed where they are installed. ``--chart FILE`` also draws the first table.
"""

import argparse
import contextlib
import functools
import importlib.util
import itertools
import logging
import os
from collections.abc import Callable

os.environ.setdefault("MUJOCO_GL", "egl")

import numpy as np
import torch
import torchrl  # noqa: F401 - it imports Triton, which crashes if dm_control has loaded Mesa first
from dm_control import suite
from tensordict import TensorDictBase
from timing import Work, median_seconds, stock, stock_and_plugin
from torchrl.envs import CatFrames, CatTensors, Compose, DMControlEnv, DoubleToFloat, EnvBase, TransformedEnv

TASKS = [("cheetah", "run"), ("cartpole", "swingup"), ("walker", "walk"), ("humanoid", "walk")]
STEPS = 500  # in a round, which starts with a reset
PIXEL_STEPS = 8


def random_actions(domain: str, task: str) -> np.ndarray:
    spec = suite.load(domain, task).action_spec()
    return np.random.default_rng(0).uniform(spec.minimum, spec.maximum, (STEPS, *spec.shape))


def stepping(env: object, actions: np.ndarray) -> Work:
    def work() -> None:
        env.reset()
        for action in actions:
            env.step(action)

    return work


def bare(domain: str, task: str) -> Work:
    return stepping(suite.load(domain, task, {"random": 0}), random_actions(domain, task))


def with_shimmy(domain: str, task: str) -> Work:
    import shimmy

    env = shimmy.DmControlCompatibilityV0(suite.load(domain, task, {"random": 0}))
    return stepping(env, random_actions(domain, task))


def with_envpool(domain: str, task: str) -> Work:
    import envpool

    env = envpool.make_dm(f"{domain.title()}{task.title()}-v1", num_envs=1, seed=0)
    return stepping(env, random_actions(domain, task)[:, None])


def step_loop(make: Callable[[], EnvBase]) -> Work:
    env = make()
    actions = env.action_spec.rand((STEPS,)).unbind()

    def work() -> None:
        tensordict = env.reset()
        for action in actions:
            _, tensordict = env.step_and_maybe_reset(tensordict.set("action", action))

    return work


def rollout(make: Callable[[], EnvBase], steps: int = STEPS) -> Work:
    return functools.partial(make().rollout, steps)


def policy_rollout(make: Callable[[], EnvBase]) -> Work:
    env = make()
    actions = itertools.cycle(env.action_spec.rand((STEPS,)).unbind())

    def policy(tensordict: TensorDictBase) -> TensorDictBase:
        return tensordict.set("action", next(actions))

    return functools.partial(env.rollout, STEPS, policy)


def cheetah(**options: object) -> EnvBase:
    return DMControlEnv("cheetah", "run", _seed=0, **options)


def stacked(env: EnvBase) -> EnvBase:
    join = CatTensors(["position", "velocity"], "observation")
    return TransformedEnv(env, Compose(join, DoubleToFloat(), CatFrames(4, dim=-1, in_keys=["observation"])))


def stacked_cheetah() -> EnvBase:
    return stacked(cheetah())


def time_task(domain: str, task: str, rounds: int) -> dict[str, float]:
    """Microseconds of CPU time for a step, by contender."""
    plugin, make = contextlib.nullcontext, functools.partial(DMControlEnv, domain, task, _seed=0)
    contenders = {"dm_control": (plugin, functools.partial(bare, domain, task))}
    for name, set_up in {"Shimmy": with_shimmy, "EnvPool": with_envpool}.items():
        if importlib.util.find_spec(name.lower()):
            contenders[name] = (plugin, functools.partial(set_up, domain, task))
    for kind, set_up in {"step": step_loop, "rollout": rollout}.items():
        contenders[f"stock {kind}"] = (stock, functools.partial(set_up, make))
        contenders[f"plugin {kind}"] = (plugin, functools.partial(set_up, make))
    contenders["plugin policy"] = (plugin, functools.partial(policy_rollout, make))
    return {name: seconds / STEPS * 1e6 for name, seconds in median_seconds(contenders, rounds).items()}


def print_tasks(times: dict[str, dict[str, float]]) -> None:
    names = list(next(iter(times.values())))
    print(f"| task | {' | '.join(names)} |\n|---|{'---:|' * len(names)}")
    for task, row in times.items():
        cells = {name: f"{time:.0f}" for name, time in row.items()}
        for kind in ("step", "rollout"):
            cells[f"plugin {kind}"] += f" ({row[f'stock {kind}'] / row[f'plugin {kind}']:.1f}x)"
        cells["plugin policy"] += f" ({row['plugin policy'] / row['dm_control']:.2f} of dm_control's)"
        print(f"| {task} | {' | '.join(cells.values())} |")


def print_variants(rounds: int) -> None:
    pixels = functools.partial(cheetah, from_pixels=True, frame_skip=4)
    variants = {
        "`rollout` with a policy that costs nothing": (functools.partial(policy_rollout, cheetah), STEPS),
        "`rollout` under CatTensors, DoubleToFloat and CatFrames": (functools.partial(rollout, stacked_cheetah), STEPS),
        "`step_and_maybe_reset` under the same": (functools.partial(step_loop, stacked_cheetah), STEPS),
        "240x320 pixels, `frame_skip=4`": (functools.partial(pixel_steps, pixels), PIXEL_STEPS),
    }
    print("\n| cheetah-run | stock | plugin |\n|---|---:|---:|")
    for name, (set_up, steps) in variants.items():
        before, after = (seconds / steps * 1e6 for seconds in stock_and_plugin(set_up, rounds))
        print(f"| {name} | {before:.0f} | {after:.0f} ({before / after:.1f}x) |")


def pixel_steps(make: Callable[[], EnvBase]) -> Work:
    """With no reset, whose frame would weigh far more in so few steps than it does in an episode."""
    env = make()
    return functools.partial(env.rollout, PIXEL_STEPS, auto_reset=False, tensordict=env.reset())


def draw(times: dict[str, dict[str, float]], file: str) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    colours = {"stock": "#d95f02", "plugin": "#1b9e77"}
    figure = Figure(figsize=(10, 2.6), layout="constrained")
    for axes, (task, row) in zip(figure.subplots(1, len(times), sharey=True), times.items(), strict=True):
        bars = axes.barh(list(row), list(row.values()), color=[colours.get(name.split()[0], "0.6") for name in row])
        axes.bar_label(bars, fmt="%.0f", padding=2)
        axes.set(title=task, xlim=(0, 1.25 * max(row.values())), ylim=(len(row) - 0.4, -0.6))
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("CPU time for a step, in microseconds (less is better)", fontsize="medium")
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(file)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--chart", metavar="FILE")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    logging.getLogger("absl").setLevel(logging.ERROR)
    task_times = {f"{domain}-{task}": time_task(domain, task, arguments.rounds) for domain, task in TASKS}
    print_tasks(task_times)
    print_variants(arguments.rounds)
    if arguments.chart:
        draw(task_times, arguments.chart)
