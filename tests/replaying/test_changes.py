"""Whatever a script does between and within updates, a replayed loss does what stock's does."""

import os

import pytest
from hypothesis import Phase, given, settings

from tests.replaying.runs import ALGORITHMS, MOVES, assert_as_without_replaying, scripts, without_replaying

_IN_TURN = [(ALGORITHMS[place % 3], name) for place, name in enumerate(MOVES)]
_ALL = [(algorithm, name) for algorithm in ALGORITHMS for name in MOVES]


@pytest.mark.parametrize(("algorithm", "name"), _ALL if os.environ.get("ALL_LAYERS") else _IN_TURN)
def test_one_move(algorithm, name):
    assert_as_without_replaying(algorithm, [name])


@settings(max_examples=8, phases=[Phase.generate])
@given(scripts)
def test_sequences(script):
    assert_as_without_replaying(*script)


@settings(max_examples=3, phases=[Phase.generate])
@given(script=scripts)
def test_sequences_on_the_device(accelerator, script):
    assert_as_without_replaying(*script, accelerator, without_replaying)  # stock's losses cannot all move
