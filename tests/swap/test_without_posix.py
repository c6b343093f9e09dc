"""Windows, by imitation: what only POSIX has is taken away after the libraries are imported."""

from tests.processes import run_code

PROGRAM = """
import importlib, os, signal, sys, warnings
import torch, torchrl.checkpoint, torchrl.collectors, torchrl.objectives, torchrl.record, torchrl.trainers
import torchrl.envs.libs.dm_control, torchrl.envs.libs.gym

importlib.import_module("multiprocessing.resource_tracker").ensure_running()  # Windows has none
for name in "register_at_fork fork sched_getaffinity getuid uname killpg O_DIRECTORY O_NOFOLLOW fdatasync".split():
    delattr(os, name)
del signal.pthread_sigmask, signal.SIGKILL
sys.modules.update(dict.fromkeys(["fcntl", "resource", "pwd", "termios"]))
open_file = os.open

def open_no_folder(path, *args, **kwargs):
    if os.path.isdir(path):
        raise PermissionError(13, "Permission denied")
    return open_file(path, *args, **kwargs)

os.open = open_no_folder
sys.modules["shutil"]._use_fd_functions = False
import torchrl_devicefix

assert not [row for row in torchrl_devicefix.status() if row.state == "skipped"]
collector = torchrl.collectors.Collector(torchrl.envs.GymEnv("Pendulum-v1"), None, frames_per_batch=5)
buffer = torchrl.data.ReplayBuffer(storage=torchrl.data.LazyTensorStorage(20))
checkpoint = torchrl.checkpoint.Checkpoint(collector=collector, buffer=buffer, logger=torchrl.record.CSVLogger("run"))
with torchrl.checkpoint.StopOnSignal():
    for _ in range(2):
        buffer.extend(collector.next())
        checkpoint.save("last"), buffer.dumps("dump")
expected = collector.next()["observation"]
checkpoint.load("last"), buffer.loads("dump")
assert torch.equal(collector.next()["observation"], expected) and len(buffer) == 10
assert sorted(os.listdir()) == ["csv_logs", "dump", "last"]
"""


def test_every_fix_loads_and_a_run_resumes(tmp_path):
    run_code(PROGRAM, cwd=tmp_path)
