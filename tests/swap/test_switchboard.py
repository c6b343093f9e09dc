import warnings

import pytest
import torchrl
from torchrl.envs import ExplorationType
from torchrl.trainers import LogValidationReward

import torchrl_devicefix
from tests.stock import stock_torchrl
from torchrl_devicefix import SkippedFixWarning, patch, status, unpatch
from torchrl_devicefix.swap import StandIn, review, switchboard
from torchrl_devicefix.swap.gate import stand_ins_of


def row(name):
    return next(row for row in status() if row.name == name)


def is_deterministic(cls=LogValidationReward):
    hook = cls(record_interval=1, record_frames=1, policy_exploration=None)
    return hook.exploration_type == ExplorationType.DETERMINISTIC


@pytest.fixture(autouse=True)
def _fresh_warnings(monkeypatch):
    monkeypatch.setattr(switchboard, "_warned", set())


def test_both_verbs_can_be_repeated():
    with stock_torchrl():
        stock = dict(vars(LogValidationReward))
    for _ in range(2):
        patch()
        patch()
        assert is_deterministic()
        unpatch()
        unpatch()
        assert dict(vars(LogValidationReward)) == stock
        assert {row.state for row in status()} == {"off"}


@pytest.mark.parametrize(
    ("choice", "on"),
    [
        ({"only": "recorder.deterministic"}, True),
        ({"only": ["recorder"]}, True),
        ({"only": "recorder.evaluation"}, False),
        ({"skip": "recorder"}, False),
        ({"only": "recorder", "skip": ["recorder.deterministic"]}, False),
        ({"skip": "recorder.evaluation"}, True),
    ],
)
def test_selection(choice, on):
    patch(**choice)
    assert is_deterministic() == on
    assert row("recorder.deterministic").state == ("active" if on else "off")
    assert is_deterministic(torchrl_devicefix.Recorder)


@pytest.mark.parametrize("argument", ["only", "skip"])
def test_an_unknown_name_lists_the_near_ones_and_changes_nothing(argument):
    before = status()
    with pytest.raises(ValueError, match=r"'recorder.determinstic'.*Did you mean 'recorder.deterministic'"):
        patch(**{argument: ["recorder.determinstic"]})
    with pytest.raises(TypeError, match="selected by name"):
        patch(**{argument: [LogValidationReward]})
    assert status() == before


def test_an_untested_version_warns_once_and_skips(monkeypatch):
    monkeypatch.setattr(torchrl, "__version__", "0.16.0")
    with pytest.warns(SkippedFixWarning, match="0.16.0 is untested") as caught:
        patch()
        patch()
    assert len(caught) == 1
    assert not is_deterministic()
    assert not is_deterministic(torchrl_devicefix.Recorder)
    assert row("recorder.deterministic").state == "skipped"
    monkeypatch.undo()


@pytest.mark.parametrize("change", ["missing", "signature"])
def test_a_changed_target_skips_its_fix_alone(change):
    unpatch()
    with pytest.MonkeyPatch.context() as monkeypatch:
        if change == "missing":
            monkeypatch.delattr(LogValidationReward, "state_dict")
        else:
            monkeypatch.setattr(LogValidationReward, "state_dict", lambda self, extra: {})
        with pytest.warns(SkippedFixWarning, match=f"recorder.state.*state_dict.*{change}") as caught:
            patch()
            patch()
        assert len(caught) == 1
        assert row("recorder.state").state == "skipped"
        assert change in row("recorder.state").detail
        assert is_deterministic()
        unpatch()


def test_a_skip_does_not_raise_when_warnings_are_errors(monkeypatch, capsys):
    monkeypatch.setattr(torchrl, "__version__", "0.16.0")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        patch()
    assert "untested" in capsys.readouterr().err
    monkeypatch.undo()


class Upstream:
    def step(self):
        return 1


@pytest.mark.parametrize("when", ["before the swap", "after the swap"])
def test_a_fast_path_steps_aside_for_a_method_that_was_not_reviewed(when):
    name = "recorder.deterministic"  # any fix will do as the carrier
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setitem(stand_ins_of, name, [])
        monkeypatch.setitem(review.reviewed(), review.label(Upstream, "step"), review.fingerprint(Upstream, "step"))
        StandIn(name, Upstream, "step")
        patch()
        assert row(name).state == "active"
        monkeypatch.setattr(Upstream, "step", lambda self: 2)
        if when == "before the swap":
            with pytest.warns(SkippedFixWarning, match="steps aside"):
                patch()
            assert not is_deterministic()
        assert row(name).state == "skipped"
        assert "Upstream.step is not the reviewed one" in row(name).detail
