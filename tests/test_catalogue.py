"""The lists that must agree: fixes, their tests, their fingerprints, the docs and the exports."""

import ast
import importlib
import inspect
import re
import runpy
from types import SimpleNamespace

import pytest

import torchrl_devicefix
from tests.processes import ROOT
from tests.stock import TESTED_FIXES, stock_torchrl
from torchrl_devicefix.swap import review
from torchrl_devicefix.swap.catalogue import PACKAGE, all_fixes
from torchrl_devicefix.swap.overrides import overrides_of

CLASSES = [name for name in torchrl_devicefix.__all__ if name[0].isupper() and not re.search("Fix|Warning", name)]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]


GENERATE = SimpleNamespace(**runpy.run_path(str(ROOT / "tools" / "generate.py")))
# Each may use those before it.
SHARED = ("swap", "devices", "workers", "state", "simulation", "evaluation", "envs.stepping")


def upstream_of(cls):
    return next(base for base in cls.__mro__ if base.__module__.startswith("torchrl."))


def area_of(cls):
    return GENERATE.area_of(cls.__module__)


def test_every_fix_is_declared_once_with_its_symptom_and_its_remedy():
    declared = list(GENERATE.declared_fixes())
    assert [fix.name for fix in declared] == list(all_fixes()), "run tools/generate.py"
    assert all(fix.reason and fix.remedy for fix in declared)


def test_every_fix_has_a_test_that_stock_fails(pytestconfig):
    if pytestconfig.args_source != pytest.Config.ArgsSource.TESTPATHS:
        pytest.skip("needs the whole suite to be collected")
    tested = pytestconfig.stash[TESTED_FIXES]
    assert {name for name, fix in all_fixes().items() if fix.after.startswith("torchrl")} <= tested


def test_every_wrapped_method_was_reviewed_and_every_override_has_its_fix():
    for fix in filter(GENERATE.load, all_fixes().values()):
        labels = {review.label(*target) for target in GENERATE.targets(fix)}
        assert labels <= set(review.reviewed()), "run tools/generate.py"
        assert overrides_of[fix.name] or fix.during_import, f"{fix.name} overrides nothing"
    assert {name for name, overrides in overrides_of.items() if overrides} <= set(all_fixes())


@pytest.mark.parametrize("name", CLASSES)
def test_a_drop_in_is_a_subclass_with_upstreams_name_and_signatures(name):
    ours = getattr(torchrl_devicefix, name)
    theirs = upstream_of(ours)
    assert ours is not theirs
    assert ours.__name__ == theirs.__name__ == {"Recorder": "LogValidationReward"}.get(name, name)
    with stock_torchrl():
        for attribute, method in inspect.getmembers(theirs, inspect.isfunction):
            if attribute in ("__init__", "__call__") or not attribute.startswith("_"):
                assert inspect.signature(getattr(ours, attribute)) == inspect.signature(method), attribute
                assert getattr(ours, attribute).__doc__ == method.__doc__, attribute


@pytest.mark.parametrize("name", CLASSES)
def test_a_drop_in_carries_every_fix_that_its_area_has_for_it(name):
    for fix in all_fixes().values():
        if fix.after.startswith("torchrl"):
            importlib.import_module(fix.after)
    ours = getattr(torchrl_devicefix, name)
    lacking = {
        f"{fix_name}: {override.name}"
        for fix_name, overrides in overrides_of.items()
        for override in overrides
        if override.owner and issubclass(ours, override.target) and not issubclass(ours, override.owner)
        if area_of(override.owner) == area_of(ours)
    }
    assert not lacking


def imported_modules(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_areas_keep_to_themselves_and_shared_packages_know_no_area():
    areas = {GENERATE.area_of(fix.source) for fix in all_fixes().values() if not fix.source.startswith(SHARED)}
    areas.add("trainers.recorder")

    def owner(module):
        return max((name for name in (*areas, *SHARED) if f"{module}.".startswith(f"{name}.")), key=len, default=None)

    for file in (ROOT / PACKAGE).rglob("*.py"):
        if own := owner(".".join(file.relative_to(ROOT / PACKAGE).parts[:-1])):
            allowed = (own, *SHARED[: SHARED.index(own) if own in SHARED else None])
            for module in imported_modules(file):
                if module.partition(".")[0] == PACKAGE:
                    assert owner(module.removeprefix(f"{PACKAGE}.")) in allowed, (file, module)


def test_one_file_names_backends():
    for file in (ROOT / PACKAGE).rglob("*.py"):
        if not {"testing", "cli"} & set(file.relative_to(ROOT).parts) and file.name != "backends.py":
            assert not re.search(r'"(cuda|mps|xpu|npu)"|torch\.(cuda|mps|xpu)|\.is_cuda', file.read_text()), file


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_in_the_docs_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w\- ]", "", text).lower().replace(" ", "-") for text in headings], anchor
