"""Running tests on stock torchrl.

A test marked ``@pytest.mark.fixes("group.thing", raises=..., match=...)`` runs twice. With the plugin it must
pass. On stock it must fail, with that exception (by default AssertionError) and message.
"""

import contextlib
import re

import pytest

import torchrl_devicefix
from torchrl_devicefix.swap.catalogue import all_fixes
from torchrl_devicefix.swap.overrides import ABSENT, overrides_of, own_stock_attribute
from torchrl_devicefix.swap.switchboard import select, selection

STOCK_PASSES = "stock torchrl passes this test"
TESTED_FIXES = pytest.StashKey[set[str]]()


@contextlib.contextmanager
def stock_torchrl():
    """Take the swap off for a while, and check that none of it is left."""
    before = selection()
    torchrl_devicefix.unpatch()
    try:
        for overrides in overrides_of.values():
            for override in overrides:
                entry = vars(override.target).get(override.name, ABSENT)
                assert entry is own_stock_attribute(override.target, override.name), override.name
        yield
    finally:
        select(before)


def pytest_configure(config):
    config.addinivalue_line("markers", "fixes(*names, raises, match): passes with the plugin, fails on stock")
    config.addinivalue_line("markers", "on_stock: the run of a `fixes` test on stock torchrl")


def pytest_generate_tests(metafunc):
    marker = metafunc.definition.get_closest_marker("fixes")
    if marker:
        assert marker.args and set(marker.args) <= set(all_fixes()), f"unknown fix in {marker.args}"
        runs = [pytest.param(False, id="plugin"), pytest.param(True, id="stock", marks=pytest.mark.on_stock)]
        metafunc.parametrize("_on_stock", runs, indirect=True)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Remember which fixes have a test on stock, before any test is deselected."""
    markers = filter(None, (item.get_closest_marker("fixes") for item in items))
    config.stash[TESTED_FIXES] = {name for marker in markers for name in marker.args}


@pytest.fixture(autouse=True)
def _on_stock(request):
    with stock_torchrl() if getattr(request, "param", False) else contextlib.nullcontext():
        yield


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    if not pyfuncitem.get_closest_marker("on_stock"):
        return (yield)
    expected = pyfuncitem.get_closest_marker("fixes").kwargs
    try:
        yield
    except expected.get("raises", AssertionError) as error:
        if not re.search(expected.get("match", ""), str(error)):
            raise
        return True
    pytest.fail(STOCK_PASSES)
