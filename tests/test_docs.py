"""The manual's programs run, and print what it says that they do."""

import doctest
import re

import pytest

from tests.processes import ROOT, python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def programs():
    for page in PAGES:
        for number, rest in enumerate(page.read_text().split("```python\n")[1:], 1):
            code, after = rest.split("```", 1)
            shown = re.search(r"should see:\n\n```text\n(.*?)```", after, re.DOTALL)
            yield pytest.param(code, shown[1] if shown else "", id=f"{page.stem}-{number}")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("code", "shown"), programs())
def test_a_program(code, shown, sim, tmp_path, monkeypatch, capsys):
    (script := tmp_path / "train.py").write_text(code)
    if code.startswith("# train.py"):  # it is there to fail
        assert shown in python("-m", "torchrl_devicefix", "run", "--sim", script, check=False).stderr
    elif "as_cuda" in code:  # a pose lasts as long as its process
        python(script)
    else:
        monkeypatch.chdir(tmp_path)
        exec(compile(code, script, "exec"), {"__name__": "__main__"})
        assert shown in capsys.readouterr().out


def test_the_readmes_fault_is_real(tmp_path):
    code = next(programs()).values[0].replace("import torchrl_devicefix", "")
    assert python("-c", code).stdout.strip().endswith("False")


@pytest.mark.parametrize("page", [page for page in PAGES if "```pycon" in page.read_text()], ids=lambda page: page.name)
def test_a_session(sim, page):
    failed, attempted = doctest.testfile(str(page), module_relative=False)
    assert attempted and not failed
