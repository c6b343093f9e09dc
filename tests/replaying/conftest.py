import logging

import pytest

from tests.replaying.runs import eagerly


@pytest.fixture
def eager():
    with eagerly():
        yield


@pytest.fixture(autouse=True)
def _no_accidents(caplog):
    """A fault in recording only costs speed, so no result would show it."""
    with caplog.at_level(logging.DEBUG, "torchrl_devicefix"):
        yield
    assert not [record for record in caplog.get_records("call") if "could not be recorded" in record.getMessage()]
