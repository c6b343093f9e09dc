"""The drift tool's list of changed methods, on one fix."""

import dataclasses
import importlib

import pytest
import torchrl
from torchrl.trainers import LogValidationReward

import torchrl_devicefix
from tests.processes import ROOT
from torchrl_devicefix.swap.catalogue import all_fixes
from torchrl_devicefix.swap.overrides import Addition, overrides_of

FIX = all_fixes()["recorder.state"]


@pytest.fixture
def drift(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tools")
    module = importlib.import_module("drift")
    monkeypatch.setattr(module, "all_fixes", lambda: {FIX.name: FIX})
    torchrl_devicefix.unpatch()
    assert module.changed_methods() == []
    yield module
    monkeypatch.undo()


@pytest.mark.parametrize(("method", "change"), [(lambda self: {}, "has other source"), (lambda self, x: {}, "takes")])
def test_a_changed_method(drift, monkeypatch, method, change):
    monkeypatch.setattr(LogValidationReward, "state_dict", method)
    (finding,) = drift.changed_methods()
    assert f"LogValidationReward.state_dict {change}" in finding


def test_an_added_method_that_upstream_has_gained(drift, monkeypatch):
    monkeypatch.setitem(overrides_of, FIX.name, [Addition(LogValidationReward, "register", print)])
    (finding,) = drift.changed_methods()
    assert "LogValidationReward.register now exists upstream" in finding


def test_an_upstream_module_that_is_gone(drift, monkeypatch):
    monkeypatch.setattr(drift, "all_fixes", lambda: {FIX.name: dataclasses.replace(FIX, after="torchrl.moved")})
    (finding,) = drift.changed_methods()
    assert "No module named 'torchrl.moved'" in finding


def test_an_untested_series(drift, monkeypatch):
    monkeypatch.setattr(torchrl, "__version__", "0.16.0")
    (finding,) = drift.changed_methods()
    assert "0.16.0 is untested" in finding
