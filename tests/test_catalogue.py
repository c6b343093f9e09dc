"""The lists that must agree: fixes, their tests, their fingerprints, the docs and the exports."""

import ast
import importlib
import inspect
import re
import runpy

import pytest

import torchrl_devicefix
from tests.processes import ROOT
from tests.stock import TESTED_FIXES, stock_torchrl
from torchrl_devicefix.swap import review
from torchrl_devicefix.swap.catalogue import AREAS, PACKAGE, all_fixes, area_fixes
from torchrl_devicefix.swap.overrides import overrides_of

CLASSES = [name for name in torchrl_devicefix.__all__ if name[0].isupper() and "Fix" not in name]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def tool(name):
    return runpy.run_path(str(ROOT / "tools" / f"{name}.py"))


def upstream_of(cls):
    return next(base for base in cls.__mro__ if base.__module__.startswith("torchrl."))


def area_of(cls):
    return max((area for area in AREAS if cls.__module__.startswith(f"{PACKAGE}.{area}.")), key=len)


def test_names_are_unique():
    assert len(all_fixes()) == sum(len(area_fixes(area)) for area in AREAS)


def test_the_page_lists_every_fix_with_its_behaviour():
    catalogue = tool("catalogue")
    page = catalogue["PAGE"].read_text()
    assert page == catalogue["render"](page), "run tools/catalogue.py"
    assert {name for name, text in catalogue["behaviours"](page).items() if text} == set(all_fixes())


def test_every_fix_has_a_test_that_stock_fails(pytestconfig):
    if pytestconfig.args_source != pytest.Config.ArgsSource.TESTPATHS:
        pytest.skip("needs the whole suite to be collected")
    tested = pytestconfig.stash[TESTED_FIXES]
    assert {name for name, fix in all_fixes().items() if fix.after.startswith("torchrl")} <= tested


def test_every_wrapped_method_was_reviewed_and_every_override_has_its_fix():
    accept = tool("accept_upstream")
    for fix in filter(accept["load"], all_fixes().values()):
        labels = {review.label(*target) for target in accept["targets"](fix)}
        assert labels <= set(review.reviewed()), "run tools/accept_upstream.py"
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


def test_areas_keep_to_themselves():
    shared = ("swap", "placement")
    for area in AREAS:
        for file in (ROOT / PACKAGE).joinpath(*area.split(".")).glob("*.py"):
            modules = [
                node.module for node in ast.walk(ast.parse(file.read_text())) if isinstance(node, ast.ImportFrom)
            ]
            for module in filter(lambda module: module.startswith(f"{PACKAGE}."), modules):
                assert f"{module}.".startswith(tuple(f"{PACKAGE}.{name}." for name in (area, *shared))), (file, module)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_in_the_docs_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w\- ]", "", text).lower().replace(" ", "-") for text in headings], anchor
