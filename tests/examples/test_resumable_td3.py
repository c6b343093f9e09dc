"""The example is killed, and started again in a new process."""

import os
import runpy
import signal
import subprocess
import sys

import pytest
import torch
from torchrl.checkpoint import Checkpoint

from tests.processes import ROOT, SEARCH_PATH, python
from torchrl_devicefix.testing import check_resume

EXAMPLE = ROOT / "examples" / "resumable_td3.py"
SMALL = ["--batches", "12", "--batch-frames", "15", "--updates", "2"]


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(EXAMPLE))


@pytest.mark.parametrize("device", ["cpu", "sim"])
def test_a_killed_run_ends_with_the_unbroken_runs_weights(example, device, sim, tmp_path):
    options = [*SMALL, "--device", device, "--out"]
    command = ["-m", "torchrl_devicefix", "run", *["--sim"] * (device == "sim"), EXAMPLE, *options, tmp_path / "killed"]
    environment = {**os.environ, "PYTHONPATH": SEARCH_PATH}
    with subprocess.Popen([sys.executable, *command], stdout=subprocess.PIPE, text=True, env=environment) as process:
        next(line for line in process.stdout if line.startswith("Batch 4:"))
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert "Batch 12" in python(*command).stdout.partition("Resumed after")[2]
    example["main"](example["parse"]([*options, str(tmp_path / "unbroken")]))
    killed, unbroken = (Checkpoint.read_component(tmp_path / name, "loss") for name in ("killed", "unbroken"))
    torch.testing.assert_close(killed, unbroken, rtol=0, atol=0)


def test_it_passes_check_resume(example):
    args = example["parse"](SMALL)
    check_resume(lambda: example["build"](args), lambda run: [example["train_on_a_batch"](run, args) for _ in range(3)])
