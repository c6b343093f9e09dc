"""Batches that are drawn ahead do not depend on the speed of any thread."""

import threading
import time

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torchrl import data
from torchrl.checkpoint import Checkpoint, GlobalRNGState
from torchrl.envs import Transform

from tests.stock import stock_torchrl

pytestmark = pytest.mark.filterwarnings("ignore")


class Counting(Transform):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, batch):
        time.sleep(0.002 * (int(batch["x"][0] * 1000) % 2))
        return batch.set("x", batch["x"] + self.calls.add_(1))


KINDS = {
    "uniform": lambda **options: data.ReplayBuffer(**options),
    "generator": lambda **options: data.ReplayBuffer(generator=torch.Generator().manual_seed(1), **options),
    "epochs": lambda **options: data.TensorDictReplayBuffer(sampler=data.SamplerWithoutReplacement(), **options),
    "prioritized": lambda **options: data.TensorDictPrioritizedReplayBuffer(alpha=0.7, beta=0.5, **options),
    "torch noise": lambda **options: data.ReplayBuffer(
        transform=lambda batch: batch.set("x", batch["x"] + torch.randn(4)), **options
    ),
    "numpy noise": lambda **options: data.ReplayBuffer(
        transform=lambda batch: batch.set("x", batch["x"] + np.random.rand()), **options
    ),
    "stateful": lambda **options: data.ReplayBuffer(transform=Counting(), **options),
}
KINDS["noise on a file"] = KINDS["torch noise"]


def build(kind):
    torch.manual_seed(0), np.random.seed(0)
    storage = data.LazyMemmapStorage(200) if kind == "noise on a file" else data.LazyTensorStorage(40)
    return KINDS[kind](storage=storage, batch_size=4, prefetch=3)


def train(buffer, pause, rounds=8):
    seen = []
    for _ in range(rounds):
        buffer.extend(TensorDict(x=torch.rand(12), batch_size=[12]))
        batch = buffer.sample()
        if pause:
            time.sleep(pause)
        seen += [batch["x"].tolist(), torch.rand(1).item(), np.random.rand()]
        if "index" in batch:
            buffer.update_priority(batch["index"], torch.rand(4))
    buffer.synchronize()
    return seen


@pytest.mark.parametrize("kind", KINDS)
def test_a_seed_repeats_and_a_resume_goes_on_at_any_speed(kind, tmp_path):
    start = train(first := build(kind), 0)
    Checkpoint(buffer=first, rng=GlobalRNGState()).save(tmp_path / "run")
    rest = train(first, 0)
    assert train(build(kind), 0.005, rounds=16) == start + rest
    Checkpoint(buffer=(resumed := build(kind)), rng=GlobalRNGState()).load(tmp_path / "run")
    assert train(resumed, 0.005) == rest


@pytest.mark.fixes("buffers.prefetch")
def test_a_slow_thread_draws_before_the_script_does():
    class Late(data.RandomSampler):
        def sample(self, *args):
            time.sleep(0.005)
            return super().sample(*args)

    def run(pause):
        torch.manual_seed(0), np.random.seed(0)
        return train(
            data.ReplayBuffer(storage=data.LazyTensorStorage(40), sampler=Late(), batch_size=4, prefetch=1), pause, 3
        )

    assert run(0) == run(0.05)


def test_the_batches_are_those_of_stock_when_its_thread_keeps_up():
    def run():
        torch.manual_seed(0)
        (buffer := data.ReplayBuffer(storage=data.LazyTensorStorage(40), batch_size=4, prefetch=1)).extend(
            torch.rand(40)
        )
        return [(buffer.sample().tolist(), buffer.synchronize()) for _ in range(5)]

    with stock_torchrl():
        expected = run()
    assert run() == expected


@pytest.mark.parametrize("is_random", [False, True])
def test_transforms_still_run_in_the_background_with_noise_of_their_own(is_random):
    (gate := threading.Event()).set()

    def slow(batch):
        assert gate.wait(10), "sample() waited for the transform"
        return batch.set("x", torch.rand(4)) if is_random else batch

    buffer = data.ReplayBuffer(storage=data.LazyTensorStorage(40), batch_size=4, prefetch=3, transform=slow)
    train(buffer, 0, rounds=1)
    gate.clear()
    batches = [buffer.sample(), buffer.sample()]
    gate.set()
    batches += [buffer.sample() for _ in range(4)]
    assert not is_random or len({batch["x"][0].item() for batch in batches}) == 6


def test_an_error_reaches_the_caller_and_the_caller_may_hold_the_lock():
    train(buffer := build("uniform"), 0, rounds=1)
    with buffer._replay_lock:
        buffer.sample()
    buffer.synchronize()
    buffer.empty()
    with pytest.raises(RuntimeError, match="empty"):
        [buffer.sample() for _ in range(4)]
