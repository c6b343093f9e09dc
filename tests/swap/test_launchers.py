"""Jobs of Hydra's launchers and ranks of torchrun repeat every set-up. None of these jobs needs to import torch."""

import json

import pytest

from tests.processes import ROOT, python

MARKS = """
import sys
marks = []

def set_up(mark):
    marks.append(mark)

def register():
    from torchrl_devicefix.swap.inheritance import repeat_in_workers
    repeat_in_workers(set_up, lambda: ("from the parent",))

def seen():
    board = sys.modules.get("torchrl_devicefix.swap.switchboard")
    fixes = board and [name for name in board.selection() if "cluster" not in name]
    return {"marks": sorted(set(marks)), "fixes": fixes}
"""
EXPECTED = {"marks": ["from the parent"], "fixes": ["losses.move"]}
SWEEP = """
import json, pathlib
{}
import marks

@hydra.main(version_base="1.3")
def main(config):
    pathlib.Path(config.answer).write_text(json.dumps(marks.seen()))

if __name__ == "__main__":
    import torchrl_devicefix
    torchrl_devicefix.patch(only="losses.move")
    marks.register()
    main()
"""
LAUNCH = """
import marks, torchrl_devicefix
torchrl_devicefix.patch(only="losses.move")
marks.register()
from torch.distributed.run import main
local = ["--nproc-per-node=1", "--master-addr=127.0.0.1", "--local-addr=127.0.0.1", "--master-port=0"]
main([*local, "rank.py", "script"])
main([*local, "--no-python", "sh", "-c", f'"{marks.sys.executable}" rank.py shell'])
"""
RANK = """
import json, os, pathlib, sys
import marks, sitecustomize
left = [entry for entry in (*sys.path, *os.environ.values(), *os.environ) if "rank_site" in entry or "SET_UPS" in entry]
pathlib.Path(sys.argv[1]).write_text(json.dumps([marks.seen(), sitecustomize.OWN, left]))
"""


@pytest.fixture
def run(tmp_path):
    (tmp_path / "marks.py").write_text(MARKS)
    return lambda *arguments: python(*arguments, cwd=tmp_path, PYTHONPATH=f"{ROOT}:{tmp_path}")


@pytest.mark.parametrize(
    ("launcher", "plugin", "imports"),
    [
        (["hydra/launcher=submitit_local"], "submitit", "import hydra"),
        (["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"], "joblib", "import torchrl_devicefix, hydra"),
    ],
)
def test_hydras_jobs(launcher, plugin, imports, run, tmp_path):
    pytest.importorskip(f"hydra_plugins.hydra_{plugin}_launcher")
    (tmp_path / "train.py").write_text(SWEEP.format(imports))
    run("train.py", "-m", *launcher, f"+answer={tmp_path / 'answer'}")
    assert json.loads((tmp_path / "answer").read_text()) == EXPECTED


def test_torchruns_ranks_keep_their_own_sitecustomize_and_path(run, tmp_path):
    for name, text in {"launch.py": LAUNCH, "rank.py": RANK, "sitecustomize.py": "OWN = True"}.items():
        (tmp_path / name).write_text(text)
    run("launch.py")
    for answer in ("script", "shell"):
        assert json.loads((tmp_path / answer).read_text()) == [EXPECTED, True, []]
