"""A script with live workers exits."""

import contextlib
import multiprocessing
import os
import signal
import sys
from multiprocessing.util import Finalize

import pytest
from torchrl.collectors import AsyncBatchedCollector, Collector, MultiAsyncCollector, MultiSyncCollector
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.envs import AsyncEnvPool, ParallelEnv

from tests.evaluation.toys import forking, linear
from tests.trainers.recorder.toys import Walk

alive = []


def used(owner, method):
    alive.append(owner)
    getattr(owner, method)()


def started():
    buffer = ReplayBuffer(storage=LazyTensorStorage(10))
    used(Collector(ParallelEnv(1, Walk), frames_per_batch=2, replay_buffer=buffer), "start")


SCRIPTS = {
    "sync": lambda: used(MultiSyncCollector([Walk], frames_per_batch=2), "next"),
    "async": lambda: used(MultiAsyncCollector([Walk] * 2, frames_per_batch=2), "next"),
    "thread": started,
    "pool": lambda: used(AsyncEnvPool([Walk], backend="multiprocessing"), "reset"),
    "batched": lambda: used(
        AsyncBatchedCollector([Walk], policy=linear(), frames_per_batch=2, env_backend="multiprocessing"), "next"
    ),
}


def status_of(script, seconds):
    """A forked child ends as a script does, in multiprocessing's exit function, and needs no imports."""

    def main():
        os.setsid()
        script()
        ended.set()
        sys.exit(3)

    with forking():
        ended, child = multiprocessing.Event(), multiprocessing.Process(target=main)
        child.start()
    try:
        if not ended.wait(60):
            raise TimeoutError("the script did not get to its end")
        child.join(seconds)
        return child.exitcode
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        child.join()


@pytest.mark.fixes("collectors.exit")
@pytest.mark.parametrize("script", SCRIPTS)
def test_it_exits_with_its_own_status(script, request):
    assert status_of(SCRIPTS[script], 1 if request.node.get_closest_marker("on_stock") else 60) == 3


def test_a_child_that_exits_leaves_its_parents_workers_alone():
    with forking():
        collector = MultiSyncCollector([Walk], frames_per_batch=2)
    try:
        assert status_of(lambda: None, 60) == 3
        assert collector.next().numel() == 2
    finally:
        collector.shutdown()


def test_a_weight_scheme_that_never_sent_anything_is_shut_down_before_the_interpreter_is(tmp_path):
    def script():
        used(collector := MultiSyncCollector([Walk], linear(), frames_per_batch=2), "next")
        collector.shutdown()
        scheme = collector._weight_sync_schemes["policy"]
        Finalize(None, lambda: (tmp_path / "seen").write_text(str(vars(scheme).get("_is_shutdown"))), exitpriority=20)

    assert status_of(script, 30) == 3
    assert (tmp_path / "seen").read_text() == "True"
