"""What `status` says before RLlib is imported. These need no ray."""

import os
import subprocess
import sys

import pytest

SCRIPT = """
import sys, torchrl_devicefix
print(*(row.state for row in torchrl_devicefix.status() if row.name == "rllib.dqn_exploration"))
assert "ray" not in sys.modules
"""


@pytest.mark.parametrize(
    ("version", "state"),
    [("2.9.3", "waiting"), ("2.59.0", "waiting"), ("2.60.0", "not needed"), ("3.0.0.dev0", "not needed")],
)
def test_status_reads_the_version_without_importing_ray(version, state, tmp_path):
    (tmp_path / "ray.py").touch()
    (tmp_path / f"ray-{version}.dist-info").mkdir()
    (tmp_path / f"ray-{version}.dist-info" / "METADATA").write_text(f"Name: ray\nVersion: {version}\n")
    path = os.pathsep.join([str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])])
    environment = {**os.environ, "PYTHONPATH": path}
    done = subprocess.run([sys.executable, "-c", SCRIPT], env=environment, capture_output=True, text=True, check=True)
    assert done.stdout.strip() == state
