"""The program of the guide "Survive preemption", stopped as a scheduler would."""

import contextlib
import itertools
import multiprocessing
import os
import random
import signal
import sys
from pathlib import Path

import torch
import torchrl.objectives
from torchrl.checkpoint import Checkpoint, CheckpointRotation
from torchrl.envs import batched_envs
from torchrl.record import CSVLogger

import torchrl_devicefix  # noqa: F401
from tests.processes import ROOT, run_code

PROGRAM = (ROOT / "docs/guides/preemption.md").read_text().split("```python\n")[1].split("```")[0]


def job(folder, stop):
    os.setpgid(0, 0)
    os.chdir(folder)
    if stop is not None:
        number, place, moment = stop
        calls, pid = itertools.count(), os.getpid()

        def tick():
            if os.getpid() == pid and next(calls) == moment:
                os.killpg(pid, number)  # the group that this job has just made

        if place == "rename":
            sys.addaudithook(lambda event, _: tick() if event == "os.rename" else None)
        elif place == "row":
            log = CSVLogger.log_scalar
            CSVLogger.log_scalar = lambda *args, **kwargs: (log(*args, **kwargs), tick())
        else:
            torch.nn.modules.module.register_module_forward_hook(lambda *_: tick())
    exec(PROGRAM, {"__name__": "__main__"})


def run(folder, stop=None):
    folder.mkdir(exist_ok=True)
    (process := multiprocessing.get_context("fork").Process(target=job, args=(folder, stop))).start()
    process.join(120)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    return process.exitcode


def outcome(folder):
    weights = Checkpoint.read_component(CheckpointRotation(folder / "checkpoints", keep_last=1).latest(), "loss")
    tables = {file.name: file.read_text() for file in folder.rglob("*.csv")}
    return {key: value.tolist() for key, value in weights.items() if torch.is_tensor(value)}, tables


def test_a_job_that_is_stopped_again_and_again_ends_as_the_unbroken_one(tmp_path):
    """In a new interpreter, since a fork of one whose autograd has started threads cannot train."""
    run_code(f"from {__name__} import compare; compare()", cwd=tmp_path)


def compare():
    tmp_path = Path.cwd()
    torchrl._utils._get_default_mp_start_method = batched_envs._get_default_mp_start_method = lambda: "fork"
    torch.optim.Adam([torch.ones(1)])  # its imports take a second, which each job would spend again
    assert run(unbroken := tmp_path / "unbroken") == 0
    moments, folder = random.Random(0), tmp_path / "stopped"
    for number, place, first, last in [
        (signal.SIGKILL, "row", 0, 4),
        (signal.SIGTERM, "forward", 100, 500),
        (signal.SIGKILL, "rename", 0, 2),
        (signal.SIGTERM, "row", 0, 4),
        (signal.SIGKILL, "row", 8, 11),
    ]:
        status = run(folder, (number, place, moments.randrange(first, last)))
        assert status == (0 if number == signal.SIGTERM else -signal.SIGKILL)
        assert not (folder / "checkpoints/checkpoint-000000000480").exists()
    assert run(folder) == 0
    assert outcome(folder) == outcome(unbroken) and len(outcome(folder)[1]["return.csv"].split()) == 12
    assert list(folder.rglob("*.after-save")) and not list(folder.glob("checkpoints/.*"))
