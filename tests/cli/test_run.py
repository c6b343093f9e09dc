"""`run` is compared with plain python on the same program."""

import pytest

from tests.processes import python

PROBE = """
import atexit, multiprocessing, sys
import sibling
main = sys.modules["__main__"]
print(sys.argv, sys.path, __name__, __file__, __package__, __spec__ and __spec__.name, type(__loader__).__name__)
print(vars(main) is globals(), sys.modules["__mp_main__"] is main, sorted(globals()))
atexit.register(lambda: print(sys.modules["__main__"] is main))
"""
ARGUMENTS = ["--help", "--", "-m", "--sim", "a=1", ""]


def launched(*arguments, **options):
    return python("-m", "torchrl_devicefix", "run", *arguments, **options)


@pytest.fixture
def project(tmp_path):
    (tmp_path / "folder").mkdir()
    for folder in (tmp_path, tmp_path / "folder"):
        (folder / "sibling.py").touch()
    for name in ("probe.py", "__main__.py"):
        (tmp_path / "folder" / name).write_text(PROBE)
    (tmp_path / "link.py").symlink_to(tmp_path / "folder" / "probe.py")
    return tmp_path


@pytest.mark.parametrize(
    "program",
    [["folder/probe.py"], ["./link.py"], ["folder"], ["-m", "folder.probe"], ["-mfolder"]],
    ids=" ".join,
)
def test_a_program_sees_what_it_sees_under_python(project, program):
    assert launched(*program, *ARGUMENTS, cwd=project).stdout == python(*program, *ARGUMENTS, cwd=project).stdout


@pytest.mark.parametrize(
    "ending", ["pass", "raise SystemExit(7)", "raise SystemExit('message')", "1 / 0", "def broken(:"]
)
def test_exit_status_and_error_output(tmp_path, ending):
    (tmp_path / "script.py").write_text(ending + "\n")
    ours, plain = (run("script.py", cwd=tmp_path, check=False) for run in (launched, python))
    assert (ours.returncode, ours.stderr) == (plain.returncode, plain.stderr)


def test_the_fixes_are_selected(tmp_path):
    (tmp_path / "script.py").write_text("import sys; print(sys.modules['torchrl_devicefix'].status()[0].state)")
    assert launched(tmp_path / "script.py").stdout == "waiting\n"


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ([], 2, "name a script"),
        (["-m"], 2, "name a script"),
        (["--smi", "script.py"], 2, "unrecognized arguments: --smi"),
        (["absent.py"], 2, "can't open file"),
        (["-m", "absent"], 1, "No module named absent"),
    ],
)
def test_bad_command_lines(tmp_path, arguments, status, message):
    done = launched(*arguments, cwd=tmp_path, check=False)
    assert done.returncode == status
    assert message in done.stderr
