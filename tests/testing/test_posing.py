"""Posing as CUDA lasts for a process, so each test starts one."""

import re

import pytest

from tests.processes import ROOT, python
from torchrl_devicefix.cli import main
from torchrl_devicefix.testing import simulated_device
from torchrl_devicefix.testing.simulator.sizes import parse_size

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
    assert re.search(r"ran \d+ operators, 0 uploads and 1 download, in 2 processes. Peak .*\n$", done.stderr)


def test_a_run_that_stays_on_the_cpu_says_that_nothing_was_checked(tmp_path):
    (tmp_path / "train.py").write_text("import torch; torch.ones(1) + 1; assert not torch.cuda.is_initialized()")
    assert python(*RUN, "train.py", cwd=tmp_path).stderr.endswith(
        ": Nothing was checked. Nothing ran on the simulated device.\n"
    )


@pytest.mark.parametrize(
    "flags",
    [
        ["--gpus", "2"],
        ["--late-copies"],
        ["--sim", "--gpus", "0"],
        ["--gpu-memory", "8GB"],
        ["--sim", "--gpu-memory", "8"],
    ],
)
def test_flags_that_make_no_sense_are_refused(flags, capsys):
    with pytest.raises(SystemExit):
        main(["run", *flags, "train.py"])
    assert re.search("need --sim|takes a number|with its unit", capsys.readouterr().err)


def test_gpus_needs_the_pose():
    with pytest.raises(ValueError, match="as_cuda=True"):
        simulated_device(gpus=2)
    with pytest.raises(ValueError, match="as_cuda=True"):
        simulated_device(gpu_memory="8GB")


@pytest.mark.parametrize(("size", "count"), [("8GB", 2**33), ("1.5 gib", 3 * 2**29), ("512M", 2**29), (7, 7)])
def test_sizes_are_binary(size, count):
    assert parse_size(size) == count


@pytest.mark.parametrize("size", ["0GB", "-1GB", "GB", "8Gbit", 0, 1.5, True])
def test_bad_sizes_are_refused(size):
    with pytest.raises(ValueError, match="such as 8GB"):
        parse_size(size)


def test_ranks_started_by_subprocess_train_together(tmp_path):
    job = ROOT / "tests" / "testing" / "distributed_job.py"
    done = python(*RUN, "--gpus=2", job, "0", tmp_path / "store", GLOO_SOCKET_IFNAME="lo", TP_SOCKET_IFNAME="lo")
    assert re.search(r"Passed\. .* in 2 processes", done.stderr.splitlines()[-1])


WITH_A_FAULTY_CHILD = """
import multiprocessing, os, subprocess, sys
import torch


def train():
    torch.ones(2**18, device="cuda", requires_grad=True).sum().backward()


if sys.argv[1:]:
    assert torch.cuda.mem_get_info()[1] == 2**23
    torch.empty(2**24, device="cuda")
forked = multiprocessing.get_context("fork").Process(target=train)
forked.start()
forked.join()
assert forked.exitcode == 0
subprocess.run([sys.executable, __file__, "child"], env={"PYTHONPATH": os.environ["CHECKOUT"]})
sys.exit("a rank has failed")
"""


def test_a_childs_fault_is_the_verdict(tmp_path):
    (tmp_path / "train.py").write_text(WITH_A_FAULTY_CHILD)
    done = python(*RUN, "--gpu-memory", "8MB", "train.py", cwd=tmp_path, check=False, CHECKOUT=str(ROOT))
    *_, error, message, verdict = done.stderr.splitlines()
    assert done.returncode == 1 and "OutOfMemoryError" in error and message == "a rank has failed"
    assert re.fullmatch(r".*: The script has a device fault\. .* 2\.00 MiB in tensors, without workspaces\.", verdict)
