"""One ``sample`` of transitions as a Collector gives them on HalfCheetah, stock against the plugin."""

import contextlib
import functools
import logging
from collections.abc import Iterator
from typing import Any

import torch
from tensordict import TensorDict
from timing import Work, median_seconds, stock
from torchrl import data

import torchrl_devicefix

CALLS, ROWS = 100, 2048


def transitions() -> TensorDict:
    def side() -> dict[str, torch.Tensor]:
        flags = {key: torch.zeros(ROWS, 1, dtype=torch.bool) for key in ("done", "terminated", "truncated")}
        counts = {"step_count": torch.zeros(ROWS, 1, dtype=torch.long), "episode_reward": torch.zeros(ROWS, 1)}
        return {"observation": torch.randn(ROWS, 17), **flags, **counts}

    after, ids = {**side(), "reward": torch.randn(ROWS, 1)}, {"traj_ids": torch.zeros(ROWS, dtype=torch.long)}
    return TensorDict({**side(), "action": torch.rand(ROWS, 6), "next": after, "collector": ids}, [ROWS])


def sampling(
    kind: type = data.TensorDictReplayBuffer,
    storage: type = data.LazyTensorStorage,
    sampler: type | None = None,
    capacity: int = 4 * ROWS,
    **options: Any,
) -> Work:
    options = {"batch_size": 256, **options, **({"sampler": sampler()} if sampler else {})}
    buffer = kind(storage=storage(capacity), **options)
    buffer.extend(transitions())
    return lambda: [buffer.sample() for _ in range(CALLS)]


@contextlib.contextmanager
def with_only_trees() -> Iterator[None]:
    """Stock has no prioritized sampler where its compiled trees do not import."""
    torchrl_devicefix.patch(only="buffers.segment_trees")
    try:
        yield
    finally:
        torchrl_devicefix.patch()


CASES: dict[str, dict[str, Any]] = {
    "random": {},
    "random, batch 8": {"batch_size": 8},
    "random, full storage": {"capacity": ROWS},
    "random, ReplayBuffer": {"kind": data.ReplayBuffer},
    "random, memory map": {"storage": data.LazyMemmapStorage},
    "random, with a transform": {"transform": lambda batch: batch},
    "random, prefetch=3": {"prefetch": 3},
    "without replacement, batch 64": {"sampler": data.SamplerWithoutReplacement, "capacity": ROWS, "batch_size": 64},
    "prioritized": {"kind": data.TensorDictPrioritizedReplayBuffer, "alpha": 0.7, "beta": 0.5},
}

if __name__ == "__main__":
    torch.set_num_threads(1)
    logging.disable(logging.INFO)
    for name, options in CASES.items():
        set_up, baseline = functools.partial(sampling, **options), with_only_trees if "alpha" in options else stock
        seconds = median_seconds({"stock": (baseline, set_up), "plugin": (contextlib.nullcontext, set_up)}, rounds=15)
        before, after = (value / CALLS * 1e6 for value in seconds.values())
        print(f"{name}: stock {before:.0f} us, plugin {after:.0f} us, {before / after:.2f}x")
