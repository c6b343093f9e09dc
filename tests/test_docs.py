"""The manual's programs run, and print what it says that they do."""

import doctest
import re
import textwrap

import pytest

from tests.processes import ROOT, python

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
# A pose as CUDA and a declared fix last as long as their process.
LASTING = ("as_cuda", "@fix")


def programs(pages):
    for page in pages:
        for number, rest in enumerate(page.read_text().split("```python\n")[1:], 1):
            code, after = rest.split("```", 1)
            shown = re.search(r"should see:\n\n```text\n(.*?)```", after, re.DOTALL)
            assert shown or "```text" not in after, f"{page.name} shows output that is not checked"
            yield pytest.param(textwrap.dedent(code), shown[1] if shown else "", id=f"{page.stem}-{number}")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("code", "shown"), list(programs(PAGES)))
def test_a_program(code, shown, sim, tmp_path, monkeypatch, capsys):
    (script := tmp_path / "train.py").write_text(code)
    if code.startswith("# train.py"):  # it is there to fail
        assert shown in python("-m", "torchrl_devicefix", "run", "--sim", script, check=False).stderr
    elif any(word in code for word in LASTING):
        assert shown in python(script).stdout
    else:
        monkeypatch.chdir(tmp_path)
        exec(compile(code, script, "exec"), names := {"__name__": "__main__"})
        for test in (value for name, value in names.items() if name.startswith("test_")):
            test(device=sim)
        assert shown in capsys.readouterr().out


def test_the_readmes_fault_is_real():
    code = next(programs([ROOT / "README.md"])).values[0].replace("import torchrl_devicefix", "")
    assert python("-c", code).stdout.strip().endswith("False")


@pytest.mark.parametrize("page", [page for page in PAGES if "```pycon" in page.read_text()], ids=lambda page: page.name)
def test_a_session(sim, page):
    failed, attempted = doctest.testfile(str(page), module_relative=False)
    assert attempted and not failed
