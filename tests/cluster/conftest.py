"""A driver process in namespaces of its own: its only network is loopback, and its children end with it.

torch.distributed listens on every interface that it finds, so loopback addresses alone would not keep it in.
"""

import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.processes import SEARCH_PATH
from torchrl_devicefix.swap.switchboard import selection

ISOLATED = ["unshare", "--map-root-user", "--net", "--uts", "--mount", "--pid", "--mount-proc", "--kill-child"]
SECONDS = 300


class Driver:
    def __init__(self, home):
        # Without this file Ray asks cloud metadata addresses, even with usage statistics off.
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        environment = {
            **os.environ,
            "HOME": str(home),
            "PYTHONPATH": SEARCH_PATH,
            "MUJOCO_GL": "disable",
            "RAY_TMPDIR": str(home),
            "RAY_USAGE_STATS_ENABLED": "0",
            # Despite its name, this is what stops Ray from finding its address by a route to a public DNS server.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "GLOO_SOCKET_IFNAME": "lo",
            "TP_SOCKET_IFNAME": "lo",
        }
        self._pipe, far_end = multiprocessing.Pipe()
        command = [*ISOLATED, sys.executable, "-m", "tests.cluster.driver", str(far_end.fileno())]
        self._log = home / "driver.log"
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                command, cwd=home, env=environment, pass_fds=[far_end.fileno()], stdout=log, stderr=log
            )
        far_end.close()

    def __call__(self, scenario, **kwargs):
        """Run a function of ``scenarios`` in the driver, with this process's selection of fixes."""
        self._pipe.send((scenario, kwargs, selection()))
        if not self._pipe.poll(SECONDS):
            self.stop()
            pytest.fail(f"{scenario} hangs:\n{self._log.read_text()[-4000:]}")
        result, error = self._pipe.recv()
        if error:
            raise RuntimeError(error)
        return result

    def stop(self):
        self._pipe.close()
        try:
            self._process.wait(20)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()


def _running_driver():
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "true"], capture_output=True).returncode:
        pytest.skip("needs Linux namespaces, through unshare, to keep the cluster on loopback")
    with tempfile.TemporaryDirectory() as home:  # short, because Ray puts Unix sockets in it
        running = Driver(Path(home))
        yield running
        running.stop()


@pytest.fixture(scope="package")
def driver():
    yield from _running_driver()


@pytest.fixture
def fresh_driver():
    """A process can hold only one RPC session with fresh workers, because torch counts them on both sides."""
    yield from _running_driver()


@pytest.fixture
def other_installs(tmp_path):
    """Values of PYTHONPATH under which a worker has no package, or an old one."""
    sources = {
        "missing": "raise ModuleNotFoundError('No module named torchrl_devicefix', name='torchrl_devicefix')",
        "old": "__version__ = '0.0.1'",
    }
    for name, source in sources.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "torchrl_devicefix.py").write_text(source)
    return {name: f"{tmp_path / name}{os.pathsep}{SEARCH_PATH}" for name in sources}
