"""Posing as CUDA lasts for a process, so each test starts one."""

import re

import pytest

from tests.processes import ROOT, python
from torchrl_devicefix.cli import main
from torchrl_devicefix.testing import simulated_device

RUN = ("-m", "torchrl_devicefix", "run", "--sim")
WITH_A_WORKER = """
import os
import torch


def work(inbox, outbox):
    assert not torch.cuda.is_initialized() and torch.cuda.device_count() == 1
    shared = inbox.recv().add_(1)
    errors = []
    for attempt in (lambda: outbox.send(shared), shared.double):
        try:
            attempt()
        except (RuntimeError, TypeError) as error:
            errors.append(str(error))
    outbox.send((errors, shared.to("cpu", non_blocking=True).isnan().item()))


if __name__ == "__main__":
    context, tensor = torch.multiprocessing.get_context("spawn"), torch.ones(1, device="cuda")
    os.environ["CUDA_VISIBLE_DEVICES"] = "1"
    ours, theirs = context.Pipe()
    worker = context.Process(target=work, args=(theirs, theirs))
    worker.start()
    theirs.close()
    ours.send(tensor)
    (resent, widened), is_late = ours.recv()
    worker.join()
    assert "received from another process" in resent and "float64" in widened and is_late
    assert tensor.item() == 2 and torch.cuda.device_count() == 2
"""


def test_the_cuda_tests_pass_on_the_simulator():
    done = python(*RUN, "--gpus", "2", "-m", "pytest", "-q", "--device=cuda", "tests/cuda", cwd=ROOT)
    assert re.search(r"\d+ passed", done.stdout) and "skipped" not in done.stdout


def test_a_worker_inherits_the_pose_and_the_flags_and_is_counted(tmp_path):
    (tmp_path / "train.py").write_text(WITH_A_WORKER)
    done = python(*RUN, "--gpus=2", "--late-copies", "--no-float64", "train.py", cwd=tmp_path, CUDA_VISIBLE_DEVICES="")
    assert re.search(r"ran \d+ operators, 0 uploads and 1 download, in 2 processes.\n$", done.stderr)


def test_a_run_that_stays_on_the_cpu_says_that_nothing_was_checked(tmp_path):
    (tmp_path / "train.py").write_text("import torch; torch.ones(1) + 1; assert not torch.cuda.is_initialized()")
    assert python(*RUN, "train.py", cwd=tmp_path).stderr.endswith("so nothing was checked.\n")


@pytest.mark.parametrize("flags", [["--gpus", "2"], ["--late-copies"], ["--sim", "--gpus", "0"]])
def test_flags_that_make_no_sense_are_refused(flags, capsys):
    with pytest.raises(SystemExit):
        main(["run", *flags, "train.py"])
    assert re.search("need --sim|takes a number", capsys.readouterr().err)


def test_gpus_needs_the_pose():
    with pytest.raises(ValueError, match="as_cuda=True"):
        simulated_device(gpus=2)
