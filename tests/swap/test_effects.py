"""Which fixes have changed a run's results."""

import multiprocessing

import pytest
import torch
from torchrl import data
from torchrl.checkpoint import Checkpoint
from torchrl.collectors import Collector
from torchrl.envs import GymEnv

import torchrl_devicefix
from torchrl_devicefix.swap import changed_results, effects

pytestmark = pytest.mark.filterwarnings("ignore")
FORK = multiprocessing.get_context("fork")


def changed():
    return {row.name for row in torchrl_devicefix.status() if row.changed_results}


def changed_by(work):
    """In a process of its own, which starts with none."""
    here, there = FORK.Pipe()
    (process := FORK.Process(target=lambda: (work(), there.send(changed())))).start()
    there.close()
    try:
        return here.recv()
    finally:
        process.join()


def collect(prefetch=None):
    collector = Collector(GymEnv("Pendulum-v1"), None, frames_per_batch=5)
    buffer = data.ReplayBuffer(storage=data.LazyTensorStorage(9), batch_size=2, prefetch=prefetch)
    buffer.extend(collector.next())
    buffer.sample()
    return Checkpoint(collector=collector, buffer=buffer)


def test_only_what_has_changed_a_result_is_named(tmp_path):
    assert changed_by(lambda: collect().save(tmp_path / "run")) == set()
    assert changed_by(lambda: collect().load(tmp_path / "run")) == {"collectors.resume"}
    assert changed_by(lambda: collect(prefetch=1)) == {"buffers.prefetch"}


def test_a_load_that_fails_has_changed_nothing(tmp_path):
    def fail():
        with pytest.raises(RuntimeError, match="net"):
            collect().register("net", torch.nn.Linear(2, 2)).load(tmp_path / "run")

    collect().register("net", torch.nn.Linear(1, 1)).save(tmp_path / "run")
    assert changed_by(fail) == set()


def test_a_process_knows_of_its_workers_and_theirs_but_not_of_its_siblings():
    assert changed_by(lambda: changed_by(lambda: changed_by(lambda: changed_results("gym.copies")))) == {"gym.copies"}
    assert changed_by(lambda: None) == set()
    reason = next(row.reason for row in torchrl_devicefix.status() if row.name == "gym.copies")
    assert any("gym.copies" in line and line.endswith(reason) for line in effects.report().splitlines())
