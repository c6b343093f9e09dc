"""No batch from before a load is handed out after it."""

import time

import pytest
import torch
from torchrl.collectors import Collector, MultiAsyncCollector
from torchrl.data import LazyTensorStorage, ReplayBuffer

from tests.collectors.builders import Drift
from tests.evaluation.toys import forking
from torchrl_devicefix import copy_env_state


class Clock(Drift):
    """Its first number counts its steps."""

    def _reset(self, tensordict):
        return self.observation_spec.zero().set("observation", self.point.clone())

    def _step(self, tensordict):
        self.point = self.point + 1
        return self._reset(None).update({"reward": torch.zeros(1), "done": torch.tensor([False])})


@pytest.mark.parametrize("read_first", [False, True])
@forking()
def test_an_asynchronous_worker_goes_on_from_the_checkpoint(read_first):
    collector = MultiAsyncCollector([Clock], frames_per_batch=4)
    try:
        state, batches = collector.state_dict(), iter(collector)
        for _ in range(3):
            next(batches)
        while not collector.queue_out.full():
            time.sleep(0.01)
        if read_first:
            copy_env_state(collector, Clock())
        collector.load_state_dict(state)
        assert [next(batches)["observation"][0, 0] for _ in range(2)] == [0, 4]
    finally:
        collector.shutdown()


def test_a_collector_that_runs_in_a_thread_is_loaded_between_two_batches():
    buffer = ReplayBuffer(storage=LazyTensorStorage(100_000))
    collector = Collector(Clock(), frames_per_batch=50, replay_buffer=buffer)
    state = collector.state_dict()
    collector.start()
    try:
        for _ in range(3):
            collector.load_state_dict(state)
            wanted = len(buffer) + 100
            while len(buffer) < wanted:
                time.sleep(0.001)
    finally:
        collector.async_shutdown()
    counts = buffer[:]["observation"][:, 0].view(-1, 50)
    assert (counts.diff() == 1).all() and (counts[:, 0] == 0).sum() >= 3
