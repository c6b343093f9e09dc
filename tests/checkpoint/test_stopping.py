"""Signals to the workers that each test starts."""

import contextlib
import ctypes
import multiprocessing
import os
import signal
import time
from functools import partial

import pytest
import torch
from torchrl.checkpoint import StopOnSignal
from torchrl.collectors import Collector, MultiSyncCollector
from torchrl.data import LazyMemmapStorage
from torchrl.data.replay_buffers.storages import tensor
from torchrl.envs import GymEnv, ParallelEnv

from torchrl_devicefix.swap.switchboard import selection

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("forked")]
FORK = multiprocessing.get_context("fork")
pendulum = partial(GymEnv, "Pendulum-v1")
COLLECTORS = {
    "parallel env": lambda: Collector(ParallelEnv(2, pendulum), None, frames_per_batch=4),
    "vector env": lambda: Collector(pendulum(num_envs=2), None, frames_per_batch=4),
    "nested": lambda: MultiSyncCollector([partial(ParallelEnv, 2, pendulum)], None, frames_per_batch=4),
}


def in_a_job(work):
    """The exit status of a process group of its own."""
    (process := FORK.Process(target=lambda: (os.setpgid(0, 0), work()))).start()
    process.join(60)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    return process.exitcode


@pytest.mark.parametrize(("kind", "built_inside"), [*((kind, False) for kind in COLLECTORS), ("nested", True)])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_collecting_goes_on_after_a_signal_to_every_process(kind, built_inside, number):
    def work():
        with contextlib.ExitStack() as stack:
            stop = stack.enter_context(StopOnSignal()) if built_inside else None
            (collector := COLLECTORS[kind]()).next()
            stop = stop or stack.enter_context(StopOnSignal())
            os.killpg(os.getpid(), number)
            time.sleep(0.05)
            assert stop.requested and collector.next().numel() == 4 and collector.state_dict()
            collector.shutdown()

    assert in_a_job(work) == 0


@contextlib.contextmanager
def one_worker(make=pendulum):
    env = ParallelEnv(1, make)
    env.reset()
    try:
        yield env, env._workers[0]
    finally:
        env._workers[0].kill()
        env._workers[0].join()
        env.is_closed = True


@pytest.mark.fixes("checkpoint.stop_on_signal")
def test_a_worker_sits_out_sigterm_only_inside_the_block():
    with one_worker() as (_, worker):
        with StopOnSignal():
            os.kill(worker.pid, signal.SIGTERM)
            worker.join(0.2)
            assert worker.is_alive()
        os.kill(worker.pid, signal.SIGTERM)
        worker.join(10)
        assert worker.exitcode == -signal.SIGTERM


def test_its_parent_can_still_terminate_a_worker_and_other_processes_are_left_alone():
    (own := FORK.Process(target=time.sleep, args=(30,))).start()
    with one_worker() as (_, worker), StopOnSignal():
        worker.terminate()
        os.kill(own.pid, signal.SIGTERM)
        worker.join(10), own.join(10)
        assert worker.exitcode == own.exitcode == -signal.SIGTERM


def test_a_worker_that_is_stuck_in_c_ends_as_on_stock():
    stuck = FORK.Event()

    class Stuck(GymEnv):
        def hang(self):
            stuck.set()
            ctypes.PyDLL(None).sleep(30)

    with one_worker(partial(Stuck, "Pendulum-v1")) as (env, worker):
        env.parent_channels[0].send(("hang", ((), {})))
        assert stuck.wait(10)
        os.kill(worker.pid, signal.SIGTERM)
        worker.join(10)
        assert worker.exitcode == -signal.SIGTERM


@pytest.mark.fixes("collectors.orphans")
def test_no_worker_outlives_a_parent_that_is_killed():
    is_on = "collectors.orphans" in selection()
    ended, held = os.pipe()  # every process of the job holds one end

    def work():
        os.setpgid(0, 0)
        with StopOnSignal():
            (collector := COLLECTORS["nested"]()).next()
            os.kill(os.getpid(), signal.SIGKILL)
        return collector

    (process := FORK.Process(target=work)).start()
    os.close(held)
    try:
        assert multiprocessing.connection.wait([ended], 20 if is_on else 0.5)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.join()
        os.close(ended)


@pytest.mark.fixes("checkpoint.stop_on_signal")
def test_a_storage_that_cleans_up_on_a_signal_waits_for_the_save():
    def work():
        with StopOnSignal() as stop:
            storage = LazyMemmapStorage(4, auto_cleanup=True)
            storage.set(range(2), torch.ones(2))
            tensor._register_cleanup_handlers() if signal.getsignal(signal.SIGTERM) is stop else None
            os.kill(os.getpid(), signal.SIGTERM)
            assert stop.requested and not getattr(storage, "_cleaned_up", False)
        assert signal.getsignal(signal.SIGTERM) is tensor._signal_cleanup_handler

    assert in_a_job(work) == 0
