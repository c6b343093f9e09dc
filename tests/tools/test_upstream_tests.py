import importlib
import json
import runpy
import shutil
import subprocess
import sys

import pytest

from tests.cluster.conftest import ISOLATED
from tests.processes import ROOT, python
from torchrl_devicefix.swap.catalogue import all_fixes

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the runner needs Linux")
TOOL = ROOT / "tools" / "upstream_tests.py"
TESTS = """
import importlib.util, os, socket, sys
import pytest

HAS_PLUGIN = "torchrl_devicefix" in sys.modules

@pytest.mark.parametrize("size", range(4))
def test_one_set_that_runs(size):
    if size:
        pytest.skip()

def test_crashes_with_the_plugin():
    if HAS_PLUGIN:
        os._exit(1)

def test_is_offline():
    assert importlib.util.find_spec("ray") is None and [name for _, name in socket.if_nameindex()] == ["lo"]

def test_downloads():
    sys.audit("socket.getaddrinfo", "host.invalid", 443, 0, 0, 0)  # what a look-up announces; none is made

def test_lacks_a_library():
    import no_such_library

def test_fails_anyway():
    assert False
"""


def checkout_with(folder, source):
    (folder / "test").mkdir()
    (file := folder / "test" / "test_sample.py").write_text(source)
    return file


def test_a_run_survives_a_crash_names_the_difference_and_resumes(tmp_path):
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "true"], capture_output=True).returncode:
        pytest.skip("needs Linux namespaces")
    checkout_with(tmp_path, TESTS)
    earlier = {
        "round": "plugin",
        "test": "test/test_sample.py::test_fails_anyway",
        "result": "failed",
        "detail": "kept",
    }
    (results := tmp_path / "results.jsonl").write_text(json.dumps(earlier) + "\n")
    done = python(TOOL, tmp_path, "--results", results, check=False)
    assert done.returncode == 1, done.stderr
    assert "NOT LISTED test/test_sample.py::test_crashes_with_the_plugin\nIt ends its process." in done.stdout
    assert "1 fail on stock too" in done.stdout and "2 pass" in done.stdout and "2 are skipped" in done.stdout
    rows = [json.loads(line) for line in results.read_text().splitlines()]
    assert [row["round"] for row in rows if row.get("test") == earlier["test"]] == ["plugin", "stock"]
    assert [row["test"][-3:] for row in rows if "one_set" in row.get("test", "")] == ["[0]"]


def test_a_session_goes_on_after_a_hang(tmp_path, monkeypatch):
    hang = "def test_{}():\n    __import__('threading').Event().wait()\n"
    file = checkout_with(tmp_path, hang.format("first") + hang.format("second"))
    monkeypatch.syspath_prepend(ROOT / "tools")
    found = importlib.import_module("upstream_session").outcomes(file, tmp_path, plugin=True, seconds=0.2)
    assert [(own.test.partition("::")[2], own.detail) for own in found] == [
        ("test_first", "It hangs."),
        ("test_second", "It hangs."),
    ]


def test_the_list_is_held_against_the_results_in_both_directions(tmp_path, capsys):
    tool = runpy.run_path(str(TOOL))
    results = tool["Results"](tmp_path / "results.jsonl")
    for name, result in zip(tool["ROUNDS"], ["failed", "passed", "failed"], strict=True):
        results.add(round=name, test="file::differs[1]", result=result, detail="")
    results.add(round="plugin", test="file::passes", result="passed", detail="")
    assert not tool["report"](results, ["file"], {"file::differs": "why"})  # the file is not finished
    results.add(finished="file")
    assert tool["report"](tool["Results"](results.path), ["file"], {"file::differs": "why"})
    assert not tool["report"](results, ["file"], {"file::differs": "why", "file::passes": "why"})
    assert "LISTED, BUT PASSES file::passes" in capsys.readouterr().out


def test_each_listed_difference_names_a_fix():
    for test, reason in json.loads((ROOT / "tools" / "upstream_differences.json").read_text()).items():
        assert reason.partition(": ")[0] in all_fixes(), test
