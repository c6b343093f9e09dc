"""One update (sample, loss, backward, Adam, targets) against stock: python benchmarks/updates.py [SAC TD3 PPO DQN]

CPU time on one thread, after the plugin has made its recordings. At width 8 and batch 8 only overhead is left.
Stable-Baselines3 is timed where it is installed. Its arithmetic differs a little.
"""

import contextlib
import importlib.util
import logging
import sys
import warnings
from collections.abc import Callable

import learners
import torch
from timing import Work, median_seconds, stock

WARM_UP = 70


def repeated(make: Callable[[], Work], times: int) -> Callable[[], Work]:
    def set_up() -> Work:
        update = make()
        for _ in range(WARM_UP):
            update()
        return lambda: [update() for _ in range(times)]

    return set_up


def row(name: str, cells: tuple[int, ...], batch: int) -> str:
    # Long rounds, since the first calls after `stock` has ended review torchrl's code again.
    times, plugin = 10 if cells[0] == 256 else 100, contextlib.nullcontext
    own, users = (
        repeated(lambda net=net: learners.with_torchrl(name, cells, batch, net), times)
        for net in (learners.mlp, learners.UsersNet)
    )
    contenders = {
        "stock": (stock, own),
        "plugin": (plugin, own),
        "plain": (stock, repeated(lambda: learners.plain_learner(name, cells, batch).update, times)),
        "stock, users'": (stock, users),
        "plugin, users'": (plugin, users),
    }
    if importlib.util.find_spec("stable_baselines3"):
        contenders["SB3"] = (stock, lambda: learners.with_sb3(name, cells, batch, times))
    seconds = median_seconds(contenders, rounds=15)
    speeds = [f"{seconds['stock'] / seconds[key]:.2f}x" if key in seconds else "" for key in ("plugin", "plain", "SB3")]
    undeclared = seconds["stock, users'"] / seconds["plugin, users'"]
    size = f"{'x'.join(map(str, cells))}, batch {batch}"
    return f"| {name} | {size} | {1e3 * seconds['stock'] / times:.2f} ms | {' | '.join(speeds)} | {undeclared:.2f}x |"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    print("| Update | Size | Stock | Plugin | Plain PyTorch | Stable-Baselines3 | Plugin, undeclared classes |")
    print("|---|---|---:|---:|---:|---:|---:|")
    for algorithm in sys.argv[1:] or learners.SIZES:
        for cells, batch in (learners.SIZES[algorithm], learners.TINY):
            print(row(algorithm, cells, batch), flush=True)
